#pragma once

#include <mutex>
#include <vector>

#include "runtime/operations.h"
#include "runtime/sampler.h"

namespace headrace {

// A recorded forward pass with its KV pool.
class Program {
 public:
  // `body` ends with the hidden state of the readout rows in `hidden`; `head` and `bias` turn that into logits.
  Program(Workspace space, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias);

  // Throws before it changes anything if an index is out of range.
  std::vector<Reading> run(const Batch& batch, const std::vector<Readout>& readouts);

 private:
  Workspace space_;
  std::vector<Operation> body_;
  Linear head_;
  Index input_vocabulary_;
  std::vector<Sampler> samplers_;  // one for each thread
  std::mutex one_step_;
};

}  // namespace headrace
