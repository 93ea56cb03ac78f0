// The operations of a traced forward pass. `check` validates shapes once, and `run` splits a step over the threads.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "runtime/attention.h"
#include "runtime/elementwise.h"
#include "runtime/linear.h"
#include "runtime/moe.h"
#include "runtime/query_key.h"
#include "runtime/recurrent.h"
#include "runtime/sparse.h"

namespace headrace {

// Outputs each token's input embedding if it has one, and otherwise its row of the table times `scale`.
struct Embed {
  MatrixRef table;  // null if every token has an input embedding
  float scale;
  std::optional<Index> image_token;  // if set, a token that has an input embedding gets this row of the table instead
  BufferRef output;

  void check(const Workspace&) const;
  void check(const Step&) const;
  void run(const Workspace&, const Step&) const;
};

// Outputs each token's DeepStack features of one level, or zeros for a token without an input embedding. A row of input
// embeddings holds the embedding and then the features of each level, all as wide as the output.
struct DeepStackFeatures {
  Index level;
  BufferRef output;

  void check(const Workspace&) const;
  void check(const Step&) const;
  void run(const Workspace&, const Step&) const;
};

enum class TokenProperty { kPosition, kType };

// Adds to each token the row of `table` that its position or its token type selects.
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
  BufferRef residual;  // the rows to add, or null; they may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Column `i` of the output is column `order[i]` of the input, or NaN if that is out of range.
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

// Copies the rows of the tokens that have a logits request.
struct SelectLogitsRows {
  BufferRef input, output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// For each logits row, outputs the mean of its sequence's rows.
struct MeanRows {
  BufferRef input, output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// `reduce` sums the rows over all ranks, in place. It is called even with no rows, because every rank must make the
// same all-reduce calls.
struct AllReduce {
  BufferRef input;
  std::function<void(std::span<float>)> reduce;
  BufferRef residual;  // the rows to add, or null
  BufferRef output;    // may be the input or the residual

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// `ForwardPass` calls each operation through `std::visit`. A new one must be listed here, and bound in binding/.
using Operation = std::variant<Embed, DeepStackFeatures, AddEmbedding, RmsNorm, Reorder, LayerNorm, Activate, ApplyGate,
                               ScaleAdd, Clamp, SliceColumns, ConcatColumns, Linear, HeadLinear, FusedMoe, RopeCosSin,
                               RopeStore, Attention, QkNorm, ScaleByPosition, SelectLogitsRows, MeanRows, AllReduce,
                               SparseRopeStore, SparseAttention, Recurrent>;

}  // namespace headrace
