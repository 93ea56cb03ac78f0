#pragma once

#include <vector>

#include "runtime/operations.h"
#include "runtime/sampler.h"

namespace headrace {

// A recorded forward pass with its KV pools. Passes that share a workspace take turns.
class Pass {
 public:
  Pass(WorkspaceRef space, std::vector<Operation> body);

  const Workspace& space() const { return *space_; }

  // Both throw before they change anything if an index is out of range.
  Step read(const Batch& batch) const { return Step(batch, space_->pools, space_->token_limit, vocabulary_); }
  void run(const Step& step) const;

 private:
  WorkspaceRef space_;
  std::vector<Operation> body_;
  Index vocabulary_;
};

// A pass whose readout rows become tokens.
class Program {
 public:
  // `body` ends with the hidden state of the readout rows in `hidden`; `head` and `bias` turn that into logits.
  // Unless `cap` is 0, they are then brought softly within it of zero.
  Program(WorkspaceRef space, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias, float cap);

  // Throws before it changes anything if an index is out of range.
  std::vector<Reading> run(const Batch& batch, const std::vector<Readout>& readouts);

 private:
  Pass pass_;
  Linear head_;
  float cap_;
  std::vector<Sampler> samplers_;  // one for each thread
};

// A pass whose rows in `result`, for each token or each readout, are its answer.
class Embedder {
 public:
  Embedder(WorkspaceRef space, std::vector<Operation> body, BufferRef result);

  Index width() const { return result_->width(); }

  // Writes the rows, one after another.
  void run(const Batch& batch, std::span<float> rows);

 private:
  Pass pass_;
  BufferRef result_;
};

}  // namespace headrace
