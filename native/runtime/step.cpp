#include "runtime/step.h"

#include <algorithm>
#include <functional>

namespace headrace {

Step::Step(const Batch& batch, const KvPool& kv, Index token_limit, Index vocabulary)
    : token_ids_(batch.tokens.begin(), batch.tokens.end()),
      token_types_(batch.token_types.begin(), batch.token_types.end()),
      bounds_(batch.bounds.begin(), batch.bounds.end()),
      readout_rows_(batch.readouts) {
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

  std::vector<Segment> segments;
  for (Index i = 0; i < std::ssize(batch.starts); ++i) segments.push_back(read_segment(batch, i, kv));
  place_tokens(std::move(segments));
  place_readouts();
  if (!batch.adapters.empty()) place_adapters(batch.adapters);
}

std::pair<Index, Index> Step::segment_around(Index row) const {
  const auto end = std::upper_bound(bounds_.begin(), bounds_.end(), row);
  return {end[-1], end[0]};
}

Step::Segment Step::read_segment(const Batch& batch, Index index, const KvPool& kv) {
  const Index first_row = batch.bounds[index], end_row = batch.bounds[index + 1];
  const Index start = batch.starts[index], end = start + end_row - first_row;
  require_below(start, batch.table_width * kPageTokens, "position");
  require_below(end, batch.table_width * kPageTokens + 1, "sequence length");
  require_below(batch.rows[index], std::ssize(batch.page_tables) / batch.table_width, "page table row");
  const Index first_page = std::ssize(page_offsets_);
  for (const Index page :
       batch.page_tables.subspan(batch.rows[index] * batch.table_width, ceil_div(end, kPageTokens))) {
    require_below(page, kv.pages(), "page");
    page_offsets_.push_back(kv.offset(page));
  }
  return {first_row, end_row, start, first_page, std::ssize(page_offsets_)};
}

void Step::place_tokens(std::vector<Segment> segments) {
  const Index* pages = page_offsets_.data();
  std::sort(segments.begin(), segments.end(), [&](const Segment& a, const Segment& b) {
    return std::lexicographical_compare(pages + a.first_page, pages + a.end_page, pages + b.first_page,
                                        pages + b.end_page);
  });
  tokens_.resize(token_ids_.size());
  for (const Segment& segment : segments) {
    for (Index row = segment.first_row; row < segment.end_row; ++row) {
      tokens_[row] = {pages + segment.first_page, segment.start + row - segment.first_row, row};
      token_queries_.push_back(tokens_[row]);
    }
  }
}

void Step::place_readouts() {
  for (const Query& query : token_queries_) {
    const auto found = std::lower_bound(readout_rows_.begin(), readout_rows_.end(), query.row);
    if (found == readout_rows_.end() || *found != query.row) continue;
    readout_queries_.push_back({query.pages, query.position, found - readout_rows_.begin()});
  }
}

void Step::place_adapters(std::span<const std::int32_t> slots) {
  require(slots.size() + 1 == bounds_.size(), "a batch needs an adapter slot for each segment, or none");
  for (Index segment = 0; segment < std::ssize(slots); ++segment)
    token_adapters_.resize(bounds_[segment + 1], slots[segment]);
  for (const Index row : readout_rows_) readout_adapters_.push_back(token_adapters_[row]);
}

}  // namespace headrace
