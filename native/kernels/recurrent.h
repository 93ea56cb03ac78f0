// The arguments of the recurrent layers' kernels. `Ops` in backends/ops.py defines what the layers compute.
#pragma once

#include "kernels/types.h"

namespace headrace {

// A head's matrix is stored in panels of this many columns, as [panel][key_size][kStatePanel]. A column never depends
// on another, so a kernel can take one panel through many tokens while that panel stays in the level 1 cache. The
// widths of heads are padded with zeros to a multiple of this size, in the state and in the kernels' arguments.
constexpr Index kStatePanel = kMaxLanes;

// A depthwise causal convolution of one head's channels.
struct ConvTask {
  const float* inputs;  // [kernel - 1 + tokens][width]: the convolution window, then the tokens
  const float* taps;    // [kernel + 1][width]: the weight of each input, then the bias
  Index width, kernel, tokens;
  bool silu;
  float length;  // the length to which each output row is scaled, or 0 to leave it as it is
  Rows output;
};

// Advances one head's matrix by one or more tokens.
struct ScanTask {
  const float* source;  // the matrix before the first token
  float* target;        // receives the matrix after the last token; it may be `source`
  Index key_size, value_size, tokens;
  Rows queries, keys;   // Mamba2's C and B
  Rows values;          // Mamba2's x; each token's output replaces its value
  const float* decays;  // for each token, the factor by which the matrix shrinks
  const float* rates;   // for each token, the delta rule's beta or Mamba2's dt
  bool delta_rule;
  float skip;  // Mamba2's D
};

// Writes `norm(values) * gate`, to exactly `width` outputs. It reads no more than `width` values or gates either.
struct GateTask {
  const float* values;
  Index width;
  Norm norm;
  const float* gate;  // null for none
  bool silu;          // whether the gate goes through SiLU
  float* output;      // may be `values`
};

}  // namespace headrace
