// Chooses a token's experts. `Routing` in backends/ops.py has the rules.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

enum class Scoring { kSoftmax, kSigmoid };

struct Choice {
  Index expert;
  float weight;
};

struct Routing {
  Index chosen;
  Scoring scoring;
  bool renormalize;
  float scale;
  VectorRef bias;  // or null
  Index groups, kept_groups;

  void check(Index experts) const;
  // Writes `chosen` different experts in rising order, whatever the logits hold.
  void route(std::span<const float> logits, Choice* choices) const;
};

}  // namespace headrace
