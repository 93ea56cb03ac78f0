// The fused mixture-of-experts operation. Each selected expert's weights are read once, for all of its tokens.
#pragma once

#include <variant>

#include "runtime/moe_routing.h"

namespace headrace {

struct Expert {
  MatrixRef up, down;            // the up projection, fused with the gate if there is one, and the down projection
  VectorRef up_bias, down_bias;  // the biases, each of which may be null
};

using ExpertActivation = std::variant<GatedActivation, UngatedActivation>;

struct MoeWeights {
  std::vector<Expert> experts;
  MoeRouting routing;
  ExpertActivation activation;
};

struct FusedMoe {
  BufferRef input, logits;
  std::shared_ptr<const MoeWeights> weights;
  BufferRef residual;  // the rows to add, or null; they may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
