#pragma once

#include <vector>

#include "runtime/operations.h"
#include "runtime/sampler.h"

namespace headrace {

// The list of operations that Python recorded by tracing a model, with the workspace that they run in. Passes that
// share a workspace must run one at a time, so callers hold its `step_mutex`.
class ForwardPass {
 public:
  ForwardPass(WorkspaceRef workspace, std::vector<Operation> body);

  const Workspace& workspace() const { return *workspace_; }

  // `make_step` validates a batch, and `run` runs every operation on the result. If a token id, position, batch slot or
  // page number is out of range, they throw before they change anything.
  Step make_step(const Batch& batch) const {
    return Step(batch, workspace_->pools, workspace_->recurrent.get(), workspace_->max_tokens, vocab_size_);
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
  // `body` writes the final hidden states to `hidden`, with a row for each position that needs logits. `head` and
  // `bias` are the LM head. `cap` is the logits' soft cap, or 0 for none.
  CompiledModel(WorkspaceRef workspace, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias,
                float cap);

  // Runs one step, and returns a result for each `LogitsRequest`, of which a sequence may have none or several. If a
  // token id, position, batch slot or page number is out of range, it throws before it changes anything.
  std::vector<SampledToken> run(const Batch& batch, const std::vector<LogitsRequest>& requests);

 private:
  ForwardPass pass_;
  Linear head_;
  float cap_;
  std::vector<Sampler> samplers_;  // one for each thread
};

// A forward pass that returns activations instead of tokens. It runs embedding models and the stages of a vision
// encoder. `result` has a row for each token, or a row for each of the batch's `logits_indices`.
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
