#include "runtime/step.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace headrace {
namespace {

std::span<const std::int32_t> pages_of(const Batch& batch, Index group, Index segment) {
  const Index end = Index{batch.starts[segment]} + batch.bounds[segment + 1] - batch.bounds[segment];
  const Index row = group * batch.table_rows + batch.rows[segment];
  return batch.page_tables.subspan(row * batch.table_width, ceil_div(end, kPageTokens));
}

// Checks the segments, and orders them by their pages in the first group, which a window never leaves stale.
std::vector<Index> sorted_segments(const Batch& batch) {
  std::vector<Index> segments(batch.starts.size());
  std::iota(segments.begin(), segments.end(), 0);
  for (const Index segment : segments) {
    const Index start = batch.starts[segment], end = start + batch.bounds[segment + 1] - batch.bounds[segment];
    require_below(start, batch.table_width * kPageTokens, "position");
    require_below(end, batch.table_width * kPageTokens + 1, "sequence length");
    require_below(batch.rows[segment], batch.table_rows, "page table row");
  }
  std::ranges::sort(segments, std::ranges::lexicographical_compare,
                    [&](Index segment) { return pages_of(batch, 0, segment); });
  return segments;
}

}  // namespace

Step::Step(const Batch& batch, std::span<const KvPool> pools, Index token_limit, Index vocabulary)
    : token_ids_(batch.tokens.begin(), batch.tokens.end()),
      token_types_(batch.token_types.begin(), batch.token_types.end()),
      bounds_(batch.bounds.begin(), batch.bounds.end()),
      readout_rows_(batch.readouts),
      rotary_positions_(batch.rotary_positions.begin(), batch.rotary_positions.end()),
      long_rope_(batch.long_rope.begin(), batch.long_rope.end()),
      buffered_(batch.buffered),
      has_gaps_(!batch.answer_starts.empty()) {
  const Index count = std::ssize(token_ids_);
  require_below(count, token_limit + 1, "the batch's token count");
  for (const Index token : token_ids_) require_below(token, vocabulary, "token");
  for (const Index row : readout_rows_) require_below(row, count, "readout index");
  require(std::adjacent_find(readout_rows_.begin(), readout_rows_.end(), std::greater_equal()) == readout_rows_.end(),
          "readout indices must rise");
  require(batch.rows.size() == batch.starts.size() && batch.bounds.size() == batch.starts.size() + 1,
          "a batch needs a start and a row for each segment, and one bound more");
  require(batch.bounds.front() == 0 && batch.bounds.back() == count &&
              std::is_sorted(batch.bounds.begin(), batch.bounds.end()),
          "bounds must rise from 0 to the number of tokens");
  require(batch.table_groups == std::ssize(pools), "a batch needs page tables for each group of layers");
  require(rotary_positions_.empty() || std::ssize(rotary_positions_) == kRotaryAxes * count,
          "a batch needs three rotary positions for each token, or none");
  require(long_rope_.empty() || std::ssize(long_rope_) == count, "a batch needs a rope flag for each token, or none");
  require_below(buffered_, std::ssize(bounds_), "the number of buffered segments");
  for (Index at = 1; at <= buffered_; ++at) require(bounds_[at] == at, "a buffered segment must have one token");
  require(!has_gaps_ || (batch.answer_starts.size() == batch.starts.size() && batch.answer_window > 0 &&
                         std::ranges::min(batch.answer_starts) >= 0 && pools.size() == 1 && !pools[0].window()),
          "an answer window needs a size, a start for each segment, and layers without a window of their own");

  const std::vector<Index> segments = sorted_segments(batch);
  groups_.reserve(pools.size());
  for (const KvPool& kv : pools) groups_.push_back(place(batch, segments, std::ssize(groups_), kv));
  if (!batch.given_indices.empty()) place_given(batch.given_indices, batch.given_values);
  if (!batch.adapters.empty()) place_adapters(batch.adapters);
}

std::pair<Index, Index> Step::segment_around(Index row) const {
  const auto end = std::upper_bound(bounds_.begin(), bounds_.end(), row);
  return {end[-1], end[0]};
}

Step::Group Step::place(const Batch& batch, std::span<const Index> segments, Index group, const KvPool& kv) const {
  Group placed;
  for (const Index segment : segments) {
    for (const Index page : pages_of(batch, group, segment)) {
      require_below(page, kv.pages(), "page");
      placed.page_offsets.push_back(kv.offset(page));
    }
  }
  placed.tokens.resize(token_ids_.size());
  const Index* pages = placed.page_offsets.data();
  for (const Index segment : segments) {
    for (Index row = bounds_[segment], position = batch.starts[segment]; row < bounds_[segment + 1];
         ++row, ++position) {
      Query query{pages, position, row};
      if (has_gaps_ && position >= batch.answer_starts[segment] + batch.answer_window) {
        query.gap_first = batch.answer_starts[segment];
        query.gap_end = position + 1 - batch.answer_window;
      }
      placed.tokens[row] = placed.token_queries.emplace_back(query);
      const auto found = std::ranges::lower_bound(readout_rows_, row);
      if (found == readout_rows_.end() || *found != row) continue;
      placed.readout_queries.emplace_back(query).row = found - readout_rows_.begin();
    }
    pages += pages_of(batch, group, segment).size();
  }
  return placed;
}

void Step::place_given(std::span<const std::int32_t> indices, std::span<const float> values) {
  require(!values.empty() && values.size() % indices.size() == 0, "a batch needs a given row for each given index");
  given_.resize(token_ids_.size());
  const std::size_t width = values.size() / indices.size();
  for (std::size_t i = 0; i < indices.size(); ++i) {
    require_below(indices[i], std::ssize(given_), "given index");
    given_[indices[i]] = values.subspan(i * width, width);
  }
}

void Step::place_adapters(std::span<const std::int32_t> slots) {
  require(slots.size() + 1 == bounds_.size(), "a batch needs an adapter slot for each segment, or none");
  for (Index segment = 0; segment < std::ssize(slots); ++segment)
    token_adapters_.resize(bounds_[segment + 1], slots[segment]);
  for (const Index row : readout_rows_) readout_adapters_.push_back(token_adapters_[row]);
}

}  // namespace headrace
