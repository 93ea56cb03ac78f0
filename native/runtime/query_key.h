// The operations that some families apply to their queries and keys, beside RoPE.
#pragma once

#include <functional>
#include <span>

#include "runtime/workspace.h"

namespace headrace {

// Applies one RMSNorm to all query heads of [q | k | v], and another to all key heads. The values are copied.
struct QkNorm {
  BufferRef input;
  NormWeights query_norm, key_norm;
  float query_factor, key_factor;  // these turn a sum of squares into a mean, or into one rank's part of the mean
  // Under tensor parallelism, this sums the means over all ranks, in place. Otherwise it is empty.
  std::function<void(std::span<float>)> reduce;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Multiplies each token's row by 1 + beta * log(1 + floor(position / period)).
struct ScaleByPosition {
  BufferRef input;
  float beta;
  Index period;
  BufferRef output;  // may be the input

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
