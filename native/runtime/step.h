#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/kv_pool.h"

namespace headrace {

constexpr Index kRotaryAxes = 3;

// `Batch` in backend.py, unchecked.
struct Batch {
  std::span<const std::int32_t> tokens, bounds, starts, rows;
  std::span<const std::int32_t> page_tables;  // [table_groups][table_rows][table_width]
  Index table_groups, table_rows, table_width;
  std::vector<Index> readouts;                     // indices into `tokens`
  std::span<const std::int32_t> token_types;       // aligned with `tokens`, if the pass reads them
  std::span<const std::int32_t> adapters;          // a slot for each segment, or empty if none has an adapter
  std::span<const std::int32_t> rotary_positions;  // [kRotaryAxes][tokens], or empty
  std::span<const std::int32_t> long_rope;         // a flag for each token, or empty if none is set
  std::span<const std::int32_t> given_indices;
  std::span<const float> given_values;  // a row for each of those
  Index buffered;
  std::span<const std::int32_t> answer_starts;  // for each segment, or empty
  Index answer_window;
};

// Which rows an activation has: one for each token of the step, or one for each readout.
enum class Extent { kTokens, kReadouts };

// A batch, checked and copied into the form that operations read. It only borrows the given rows.
class Step {
 public:
  Step(const Batch& batch, std::span<const KvPool> pools, Index token_limit, Index vocabulary);
  Step(const Step&) = delete;

  Index rows(Extent extent) const { return std::ssize(queries(extent)); }
  Index token_id(Index row) const { return token_ids_[row]; }
  const Query& token(Index row, Index group = 0) const { return groups_[group].tokens[row]; }
  Index readout_row(Index readout) const { return readout_rows_[readout]; }

  bool is_buffered(Index row) const { return row < buffered_; }
  bool has_gaps() const { return has_gaps_; }

  std::span<const Index> token_types() const { return token_types_; }

  Index rotary_position(Index axis, Index row) const {
    return rotary_positions_.empty() ? token(row).position : rotary_positions_[axis * std::ssize(token_ids_) + row];
  }

  bool takes_long_rope(Index row) const { return !long_rope_.empty() && long_rope_[row]; }

  // For each token what stands in for its embedding, or an empty row. Empty if none has one.
  std::span<const std::span<const float>> given() const { return given_; }

  // Each row's slot, or empty if none has an adapter.
  std::span<const Index> adapters(Extent extent) const {
    return extent == Extent::kTokens ? token_adapters_ : readout_adapters_;
  }

  // The first row of a token's segment, and the row after its last.
  std::pair<Index, Index> segment_around(Index row) const;

  // Every row, ordered so that sequences with a common prefix are neighbours.
  std::span<const Query> queries(Extent extent, Index group = 0) const {
    return extent == Extent::kTokens ? groups_[group].token_queries : groups_[group].readout_queries;
  }

 private:
  // The rows as one KV pool has them.
  struct Group {
    std::vector<Index> page_offsets;
    std::vector<Query> tokens, token_queries, readout_queries;
  };

  Group place(const Batch& batch, std::span<const Index> segments, Index group, const KvPool& kv) const;
  void place_adapters(std::span<const std::int32_t> slots);
  void place_given(std::span<const std::int32_t> indices, std::span<const float> values);

  std::vector<Index> token_ids_, token_types_, bounds_, readout_rows_, rotary_positions_, long_rope_, token_adapters_,
      readout_adapters_;
  Index buffered_;
  bool has_gaps_;
  std::vector<Group> groups_;
  std::vector<std::span<const float>> given_;
};

}  // namespace headrace
