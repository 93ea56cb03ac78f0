// Selects a token's experts. `MoeRouting` in backends/ops.py defines the rules.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

enum class MoeScoring { kSoftmax, kSigmoid };

struct ExpertChoice {
  Index expert;
  float weight;
};

struct MoeRouting {
  Index top_k;
  MoeScoring scoring;
  bool renormalize;
  float scale;
  VectorRef bias;  // a bias on the scores that affects only which experts are chosen, or null
  Index num_groups, top_k_groups;
  VectorRef expert_scales;  // a last factor on each expert's weight, or null

  void check(Index experts) const;
  // Writes `top_k` distinct experts in ascending order, even if the logits hold NaN.
  void route(std::span<const float> logits, ExpertChoice* choices) const;
};

}  // namespace headrace
