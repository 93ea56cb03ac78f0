// A mixture of experts. Each expert that some token has chosen is read once, for all of those tokens.
#pragma once

#include "runtime/routing.h"

namespace headrace {

struct Expert {
  MatrixRef up, down;
  VectorRef up_bias, down_bias;  // or null
};

struct Mixture {
  std::vector<Expert> experts;
  Routing routing;
  Activation activation;
};

struct Mix {
  BufferRef input, logits;
  std::shared_ptr<const Mixture> mixture;
  BufferRef residual;  // or null; may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
