#pragma once

#include "runtime/workspace.h"

namespace headrace {

// A recurrent layer between its projections: a short convolution, a gated delta net or Mamba2, as the workspace's
// `StatePool` says. `Ops` in backends/ops.py defines them. A member that the kind of layer does not have is null.
struct Recurrent {
  BufferRef input;
  BufferRef ba;  // the gated delta net's second input
  Index layer;   // the index among the recurrent layers
  VectorRef conv_weight, conv_bias, a_log, dt_bias, skip;
  NormWeights norm;
  float min_dt, max_dt;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
