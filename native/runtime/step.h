#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/kv_pool.h"

namespace headrace {

// `Batch` in backend.py, unchecked.
struct Batch {
  std::span<const std::int32_t> tokens, bounds, starts, rows;
  std::span<const std::int32_t> page_tables;  // [rows][table_width]
  Index table_width;
  std::vector<Index> readouts;                     // indices into `tokens`
  std::span<const std::int32_t> token_types = {};  // aligned with `tokens`, if the pass reads them
  std::span<const std::int32_t> adapters = {};     // a slot for each segment, or empty if none has an adapter
};

// Which rows an activation has: one for each token of the step, or one for each readout.
enum class Extent { kTokens, kReadouts };

// A batch, checked and copied into the form that operations read.
class Step {
 public:
  Step(const Batch& batch, const KvPool& kv, Index token_limit, Index vocabulary);
  Step(const Step&) = delete;

  Index rows(Extent extent) const { return std::ssize(queries(extent)); }
  Index token_id(Index row) const { return token_ids_[row]; }
  const Query& token(Index row) const { return tokens_[row]; }
  Index readout_row(Index readout) const { return readout_rows_[readout]; }

  std::span<const Index> token_types() const { return token_types_; }

  // Each row's slot, or empty if none has an adapter.
  std::span<const Index> adapters(Extent extent) const {
    return extent == Extent::kTokens ? token_adapters_ : readout_adapters_;
  }

  // The first row of a token's segment, and the row after its last.
  std::pair<Index, Index> segment_around(Index row) const;

  // Every row, ordered so that sequences with a common prefix are neighbours.
  std::span<const Query> queries(Extent extent) const {
    return extent == Extent::kTokens ? token_queries_ : readout_queries_;
  }

 private:
  struct Segment {
    Index first_row, end_row, start, first_page, end_page;
  };

  Segment read_segment(const Batch& batch, Index index, const KvPool& kv);
  void place_tokens(std::vector<Segment> segments);
  void place_readouts();
  void place_adapters(std::span<const std::int32_t> slots);

  std::vector<Index> token_ids_, token_types_, bounds_, readout_rows_, page_offsets_, token_adapters_,
      readout_adapters_;
  std::vector<Query> tokens_, token_queries_, readout_queries_;
};

}  // namespace headrace
