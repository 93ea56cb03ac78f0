#include "runtime/step.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace headrace {
namespace {

std::span<const std::int32_t> pages_of(const Batch& batch, Index group, Index sequence) {
  const Index end =
      Index{batch.start_positions[sequence]} + batch.query_start_loc[sequence + 1] - batch.query_start_loc[sequence];
  const Index row = group * batch.table_slots + batch.batch_slots[sequence];
  return batch.page_tables.subspan(row * batch.table_width, ceil_div(end, kPageTokens));
}

// Validates the batch's sequences, and returns their indices sorted by their KV page numbers. Sequences that share a
// prefix thus become adjacent, which lets attention read the shared pages once. The sort uses cache group 0, because
// that group has no sliding window and so lists every page.
std::vector<Index> sorted_sequences(const Batch& batch) {
  std::vector<Index> sequences(batch.start_positions.size());
  std::iota(sequences.begin(), sequences.end(), 0);
  for (const Index sequence : sequences) {
    const Index start = batch.start_positions[sequence],
                end = start + batch.query_start_loc[sequence + 1] - batch.query_start_loc[sequence];
    require_below(start, batch.table_width * kPageTokens, "position");
    require_below(end, batch.table_width * kPageTokens + 1, "sequence length");
    require_below(batch.batch_slots[sequence], batch.table_slots, "batch slot");
  }
  std::ranges::sort(sequences, std::ranges::lexicographical_compare,
                    [&](Index sequence) { return pages_of(batch, 0, sequence); });
  return sequences;
}

}  // namespace

Step::Step(const Batch& batch, std::span<const KvPool> pools, const StatePool* states, Index max_tokens,
           Index vocab_size)
    : token_ids_(batch.tokens.begin(), batch.tokens.end()),
      token_types_(batch.token_types.begin(), batch.token_types.end()),
      query_start_loc_(batch.query_start_loc.begin(), batch.query_start_loc.end()),
      logits_indices_(batch.logits_indices),
      rotary_positions_(batch.rotary_positions.begin(), batch.rotary_positions.end()),
      long_rope_(batch.long_rope.begin(), batch.long_rope.end()),
      image_lookahead_(batch.image_lookahead.begin(), batch.image_lookahead.end()) {
  const Index count = std::ssize(token_ids_);
  require_below(count, max_tokens + 1, "the batch's token count");
  for (const Index token : token_ids_) require_below(token, vocab_size, "token");
  for (const Index row : logits_indices_) require_below(row, count, "logits request index");
  require(
      std::adjacent_find(logits_indices_.begin(), logits_indices_.end(), std::greater_equal()) == logits_indices_.end(),
      "logits request indices must be ascending");
  require(batch.batch_slots.size() == batch.start_positions.size() &&
              batch.query_start_loc.size() == batch.start_positions.size() + 1,
          "each sequence needs a start position and a batch slot, and query_start_loc one more entry");
  require(batch.query_start_loc.front() == 0 && batch.query_start_loc.back() == count &&
              std::is_sorted(batch.query_start_loc.begin(), batch.query_start_loc.end()),
          "query_start_loc must ascend from 0 to the number of tokens");
  require(batch.table_groups == std::ssize(pools), "a batch needs page tables for each group of layers");
  require(rotary_positions_.empty() || std::ssize(rotary_positions_) == kRotaryAxes * count,
          "a batch needs three rotary positions for each token, or none");
  require(long_rope_.empty() || std::ssize(long_rope_) == count, "a batch needs a rope flag for each token, or none");
  if (!image_lookahead_.empty()) check_image_lookahead();

  const std::vector<Index> sequences = sorted_sequences(batch);
  groups_.reserve(pools.size());
  for (Index group = 0; group < std::ssize(pools); ++group) {
    if (states && group == states->cache_group()) {
      groups_.emplace_back();
      recurrent_sequences_ =
          states->validate(batch.group_inputs[group].recurrent, batch.query_start_loc, batch.batch_slots);
    } else {
      groups_.push_back(build_group(batch, sequences, group, pools[group]));
    }
  }
  if (!batch.embedding_indices.empty()) index_input_embeddings(batch.embedding_indices, batch.embedding_values);
  if (!batch.lora_slots.empty()) expand_lora_slots(batch.lora_slots);
}

std::pair<Index, Index> Step::sequence_rows(Index row) const {
  const auto end = std::upper_bound(query_start_loc_.begin(), query_start_loc_.end(), row);
  return {end[-1], end[0]};
}

void Step::check_image_lookahead() const {
  require(image_lookahead_.size() == token_ids_.size(), "a batch needs an image lookahead for each token, or none");
  for (Index row = 0; row < std::ssize(image_lookahead_); ++row) {
    require_below(image_lookahead_[row], sequence_rows(row).second - row, "image lookahead");
  }
}

void Step::check_group_input(const GroupInput& input, const KvPool& kv) const {
  require_below(input.buffered, std::ssize(query_start_loc_), "the number of buffered sequences");
  for (Index at = 1; at <= input.buffered; ++at)
    require(query_start_loc_[at] == at, "a buffered sequence must have one token");
  if (input.answer_starts.empty()) return;
  require(input.answer_starts.size() + 1 == query_start_loc_.size() && input.answer_window > 0 &&
              std::ranges::min(input.answer_starts) >= 0 && !kv.window(),
          "an answer window needs a size, a start for each sequence, and layers without a sliding window");
}

Step::Group Step::build_group(const Batch& batch, std::span<const Index> sequences, Index group,
                              const KvPool& kv) const {
  const GroupInput& input = batch.group_inputs[group];
  check_group_input(input, kv);
  Group built{};
  built.buffered = input.buffered, built.has_gaps = !input.answer_starts.empty();
  for (const Index sequence : sequences) {
    for (const Index page : pages_of(batch, group, sequence)) {
      require_below(page, kv.pages(), "page");
      built.page_offsets.push_back(kv.offset(page));
    }
  }
  built.tokens.resize(token_ids_.size());
  const Index* pages = built.page_offsets.data();
  for (const Index sequence : sequences) {
    for (Index row = query_start_loc_[sequence], position = batch.start_positions[sequence];
         row < query_start_loc_[sequence + 1]; ++row, ++position) {
      Query query{pages, position, row};
      if (built.has_gaps && position >= input.answer_starts[sequence] + input.answer_window) {
        query.gap_first = input.answer_starts[sequence];
        query.gap_end = position + 1 - input.answer_window;
      }
      built.tokens[row] = built.token_queries.emplace_back(query);
      const auto found = std::ranges::lower_bound(logits_indices_, row);
      if (found == logits_indices_.end() || *found != row) continue;
      built.logits_queries.emplace_back(query).row = found - logits_indices_.begin();
    }
    pages += pages_of(batch, group, sequence).size();
  }
  return built;
}

void Step::index_input_embeddings(std::span<const std::int32_t> indices, std::span<const float> values) {
  require(!values.empty() && values.size() % indices.size() == 0,
          "a batch needs an input embedding for each embedding index");
  input_embeddings_.resize(token_ids_.size());
  const std::size_t width = values.size() / indices.size();
  for (std::size_t i = 0; i < indices.size(); ++i) {
    require_below(indices[i], std::ssize(input_embeddings_), "input embedding index");
    input_embeddings_[indices[i]] = values.subspan(i * width, width);
  }
}

void Step::expand_lora_slots(std::span<const std::int32_t> slots) {
  require(slots.size() + 1 == query_start_loc_.size(), "a batch needs a LoRA slot for each sequence, or none");
  for (Index sequence = 0; sequence < std::ssize(slots); ++sequence)
    token_lora_slots_.resize(query_start_loc_[sequence + 1], slots[sequence]);
  for (const Index row : logits_indices_) logits_lora_slots_.push_back(token_lora_slots_[row]);
}

}  // namespace headrace
