#pragma once

#include <vector>

#include "runtime/operations.h"
#include "runtime/sampler.h"

namespace headrace {

// A traced forward pass with its KV pools. Passes that share a workspace run one at a time.
class ForwardPass {
 public:
  ForwardPass(WorkspaceRef workspace, std::vector<Operation> body);

  const Workspace& workspace() const { return *workspace_; }

  // If an index is out of range, both throw before they change anything.
  Step make_step(const Batch& batch) const {
    return Step(batch, workspace_->pools, workspace_->max_tokens, vocab_size_);
  }
  void run(const Step& step) const;

 private:
  WorkspaceRef workspace_;
  std::vector<Operation> body_;
  Index vocab_size_;
};

// A forward pass, followed by the LM head and the sampler.
class CompiledModel {
 public:
  // `body` leaves the hidden states of the logits rows in `hidden`, and `head` and `bias` turn them into logits. `cap`
  // is the logits' soft cap, or 0 for none.
  CompiledModel(WorkspaceRef workspace, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias,
                float cap);

  // If an index is out of range, throws before it changes anything.
  std::vector<SampledToken> run(const Batch& batch, const std::vector<LogitsRequest>& requests);

 private:
  ForwardPass pass_;
  Linear head_;
  float cap_;
  std::vector<Sampler> samplers_;  // one for each thread
};

// A forward pass that returns the rows of `result`: one for each token, or one for each logits row.
class CompiledEmbedder {
 public:
  CompiledEmbedder(WorkspaceRef workspace, std::vector<Operation> body, BufferRef result);

  Index width() const { return result_->width(); }

  // Runs the batch, and writes the result's rows contiguously to `rows`.
  void run(const Batch& batch, std::span<float> rows);

 private:
  ForwardPass pass_;
  BufferRef result_;
};

}  // namespace headrace
