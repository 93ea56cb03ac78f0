#pragma once

#include <mutex>
#include <vector>

#include "runtime/operations.h"
#include "runtime/sampler.h"

namespace headrace {

// A recorded forward pass with its KV pool.
class Pass {
 public:
  Pass(Workspace space, std::vector<Operation> body);

  const Workspace& space() const { return space_; }

  // Both throw before they change anything if an index is out of range.
  Step read(const Batch& batch) const { return Step(batch, space_.kv, space_.token_limit, vocabulary_); }
  void run(const Step& step) const;

 private:
  Workspace space_;
  std::vector<Operation> body_;
  Index vocabulary_;
};

// A pass whose readout rows become tokens.
class Program {
 public:
  // `body` ends with the hidden state of the readout rows in `hidden`; `head` and `bias` turn that into logits.
  Program(Workspace space, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias);

  // Throws before it changes anything if an index is out of range.
  std::vector<Reading> run(const Batch& batch, const std::vector<Readout>& readouts);

 private:
  Pass pass_;
  Linear head_;
  std::vector<Sampler> samplers_;  // one for each thread
  std::mutex one_step_;
};

// A pass whose readout rows, in `result`, are its answer.
class Embedder {
 public:
  Embedder(Workspace space, std::vector<Operation> body, BufferRef result);

  // The rows, one after another.
  std::vector<float> run(const Batch& batch);

 private:
  Pass pass_;
  BufferRef result_;
  std::mutex one_step_;
};

}  // namespace headrace
