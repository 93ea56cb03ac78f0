#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/kv_pool.h"
#include "runtime/state_pool.h"

namespace headrace {

constexpr Index kRotaryAxes = 3;

// What one cache group needs in a step, beyond its page tables.
struct GroupInput {
  // For HiSparse's cache group: this many sequences at the start of the batch are decoding, and read their keys through
  // an LRU buffer on the device (see `SparseKv`).
  Index buffered = 0;
  // For a cache group with an answer window, in which a token attends to its whole prompt but only to the latest
  // generated tokens: the position of each sequence's first generated token, and the size of that window.
  std::span<const std::int32_t> answer_starts;
  Index answer_window = 0;
  RecurrentInputs recurrent;  // for the recurrent cache group
};

// Mirrors `Batch` in backends/backend.py. Its contents are not yet validated.
struct Batch {
  std::span<const std::int32_t> tokens, query_start_loc, start_positions, batch_slots;
  std::span<const std::int32_t> page_tables;  // [table_groups][table_slots][table_width]
  Index table_groups, table_slots, table_width;
  std::vector<Index> logits_indices;               // the indices in `tokens` of the positions that need logits
  std::span<const std::int32_t> token_types;       // the type of each token, if the pass reads them
  std::span<const std::int32_t> lora_slots;        // a LoRA slot for each sequence, or empty if none has one
  std::span<const std::int32_t> rotary_positions;  // the M-RoPE positions as [kRotaryAxes][tokens], or empty
  std::span<const std::int32_t> long_rope;         // whether each token uses longrope's long frequencies, or empty
  std::span<const std::int32_t> image_lookahead;   // for each token, the later tokens of its image, or empty
  std::span<const std::int32_t> embedding_indices;
  std::span<const float> embedding_values;  // a row for each embedding index
  std::vector<GroupInput> group_inputs;     // one for each of `table_groups`
};

// Which rows an activation has: one for each token of the step, or one for each logits request.
enum class RowKind { kTokens, kLogits };

// A batch, validated and copied into the form that operations read. Only the input embeddings are borrowed.
//
// Operations trust a `Step`, so every index that a kernel will follow is checked when it is built. For each cache
// group, it holds a `Query` for each token, which gives the token's position and the pages of its sequence.
class Step {
 public:
  // `states` is null unless the model has recurrent layers.
  Step(const Batch& batch, std::span<const KvPool> pools, const StatePool* states, Index max_tokens, Index vocab_size);
  Step(const Step&) = delete;

  Index rows(RowKind row_kind) const { return std::ssize(queries(row_kind)); }
  Index token_id(Index row) const { return token_ids_[row]; }
  const Query& token(Index row, Index group = 0) const { return groups_[group].tokens[row]; }
  Index token_of_logits_row(Index logits_row) const { return logits_indices_[logits_row]; }

  bool is_buffered(Index row, Index group) const { return row < groups_[group].buffered; }
  bool has_gaps(Index group) const { return groups_[group].has_gaps; }

  std::span<const RecurrentSequence> recurrent_sequences() const { return recurrent_sequences_; }

  std::span<const Index> token_types() const { return token_types_; }

  Index rotary_position(Index axis, Index row) const {
    return rotary_positions_.empty() ? token(row).position : rotary_positions_[axis * std::ssize(token_ids_) + row];
  }

  bool uses_long_rope(Index row) const { return !long_rope_.empty() && long_rope_[row]; }

  // Returns, for each token, how many later tokens belong to its image. Empty if the batch does not say.
  std::span<const Index> image_lookahead() const { return image_lookahead_; }

  // Returns each token's input embedding, or an empty row if it has none. Empty if no token has one.
  std::span<const std::span<const float>> input_embeddings() const { return input_embeddings_; }

  // Returns each row's LoRA slot. Empty if no row has an adapter.
  std::span<const Index> lora_slots(RowKind row_kind) const {
    return row_kind == RowKind::kTokens ? token_lora_slots_ : logits_lora_slots_;
  }

  // Returns the range [first, end) of the rows of the sequence that contains `row`.
  std::pair<Index, Index> sequence_rows(Index row) const;

  // Returns a query for every row, ordered so that sequences with a common prefix are adjacent.
  std::span<const Query> queries(RowKind row_kind, Index group = 0) const {
    return row_kind == RowKind::kTokens ? groups_[group].token_queries : groups_[group].logits_queries;
  }

 private:
  // The step's rows, with their KV pages in one cache group's pool.
  struct Group {
    std::vector<Index> page_offsets;
    // `tokens` is indexed by row. The other two are in the order that `queries()` returns.
    std::vector<Query> tokens, token_queries, logits_queries;
    Index buffered;  // the number of buffered sequences, each of which has one row
    bool has_gaps;
  };

  void check_group_input(const GroupInput& input, const KvPool& kv) const;
  Group build_group(const Batch& batch, std::span<const Index> sequences, Index group, const KvPool& kv) const;
  void check_image_lookahead() const;
  void expand_lora_slots(std::span<const std::int32_t> slots);
  void index_input_embeddings(std::span<const std::int32_t> indices, std::span<const float> values);

  std::vector<Index> token_ids_, token_types_, query_start_loc_, logits_indices_, rotary_positions_, long_rope_,
      image_lookahead_, token_lora_slots_, logits_lora_slots_;
  std::vector<Group> groups_;  // the recurrent cache group's entry is empty
  std::vector<RecurrentSequence> recurrent_sequences_;
  std::vector<std::span<const float>> input_embeddings_;
};

}  // namespace headrace
