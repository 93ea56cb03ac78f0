// The operations of a recorded pass. Each checks its shapes once, and splits its work over the pool at every step.
#pragma once

#include <functional>
#include <variant>

#include "runtime/attention.h"
#include "runtime/experts.h"
#include "runtime/linear.h"
#include "runtime/sparse.h"

namespace headrace {

// Each token's given row, or else its row of the table, scaled.
struct Embed {
  MatrixRef table;  // null if every token has a given row
  float scale;
  BufferRef output;

  void check(const Workspace&) const;
  void check(const Step&) const;
  void run(const Workspace&, const Step&) const;
};

enum class TokenProperty { kPosition, kType };

struct AddEmbedding {
  BufferRef input;
  MatrixRef table;
  TokenProperty by;
  BufferRef output;

  void check(const Workspace&) const;
  void check(const Step&) const;
  void run(const Workspace&, const Step&) const;
};

struct RmsNorm {
  BufferRef input;
  NormWeights norm;
  BufferRef residual;  // or null; may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Column `i` of the output is column `order[i]` of the input, or NaN if there is none.
struct Reorder {
  BufferRef input;
  VectorRef order;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct LayerNorm {
  BufferRef input;
  NormWeights norm;
  VectorRef bias;
  BufferRef output;  // may be the input

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct Activate {
  BufferRef input;
  Curve curve;
  BufferRef output;  // may be the input

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct ReadoutRows {
  BufferRef input, output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// For each readout, the mean of its segment's rows.
struct MeanRows {
  BufferRef input, output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// `total` sums the rows over all ranks, in place. It is called even for no rows, so that the ranks stay in step.
struct SumRanks {
  BufferRef input;
  std::function<void(std::span<float>)> total;
  BufferRef residual;  // or null
  BufferRef output;    // may be either of them

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

using Operation =
    std::variant<Embed, AddEmbedding, RmsNorm, Reorder, LayerNorm, Activate, Linear, HeadLinear, Mix, Turns, RopeStore,
                 Attention, ReadoutRows, MeanRows, SumRanks, SlotStore, SparseAttention>;

}  // namespace headrace
