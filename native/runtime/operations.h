// The operations of a recorded pass. Each checks its shapes once, and splits its work over the pool at every step.
#pragma once

#include <memory>
#include <variant>

#include "runtime/buffer.h"
#include "runtime/weights.h"

namespace headrace {

using BufferRef = std::shared_ptr<const Buffer>;
using MatrixRef = std::shared_ptr<const Matrix>;
using VectorRef = std::shared_ptr<const Vector>;

// What operations run on.
struct Workspace {
  static constexpr Index kMostQueries = 32;  // in one attention task

  Workspace(std::shared_ptr<Device> device, KvPool kv, Index token_limit);

  std::shared_ptr<Device> device;
  KvPool kv;
  Index token_limit;
  Buffer scratch;  // a row for each thread
};

struct NormWeights {
  VectorRef weight;  // null for no norm
  float eps;

  Norm view() const { return {weight ? weight->data() : nullptr, eps}; }
};

struct Embed {
  MatrixRef table;
  BufferRef output;

  void check(const Workspace&) const;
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

struct Linear {
  BufferRef input;
  MatrixRef weight;
  Activation activation;
  VectorRef bias;      // or null
  BufferRef residual;  // or null; may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;

  // For an output that holds only some rows: `run_rows` reads `rows` rows from `first` on, and writes them at its top.
  void check_inputs(const Workspace&) const;
  void run_rows(const Workspace&, Index first, Index rows) const;
};

// The cosines and sines of each token's position, which all layers share.
struct Turns {
  VectorRef frequencies;
  float scale;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct RopeStore {
  BufferRef qkv, turns;
  Index layer;
  NormWeights query_norm, key_norm;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct Attention {
  BufferRef queries;
  Index layer;
  float scale;
  bool two_way;  // a token sees to the end of its segment
  BufferRef output;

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

using Operation = std::variant<Embed, AddEmbedding, RmsNorm, LayerNorm, Activate, Linear, Turns, RopeStore, Attention,
                               ReadoutRows, MeanRows>;

}  // namespace headrace
