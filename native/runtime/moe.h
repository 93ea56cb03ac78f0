// The fused mixture-of-experts operation. Each selected expert's weights are read once, for all of its tokens.
#pragma once

#include "runtime/moe_routing.h"

namespace headrace {

struct Expert {
  MatrixRef up, down;
  VectorRef up_bias, down_bias;  // or null
};

struct MoeWeights {
  std::vector<Expert> experts;
  MoeRouting routing;
  GatedActivation activation;
};

struct FusedMoe {
  BufferRef input, logits;
  std::shared_ptr<const MoeWeights> weights;
  BufferRef residual;  // or null; may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
