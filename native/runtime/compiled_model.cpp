#include "runtime/compiled_model.h"

#include <algorithm>
#include <limits>

namespace headrace {
namespace {

// Logits are computed this many rows at a time, because those of a whole prompt would take gigabytes.
constexpr Index kLogitRows = 48;

}  // namespace

ForwardPass::ForwardPass(WorkspaceRef workspace, std::vector<Operation> body)
    : workspace_(std::move(workspace)), body_(std::move(body)), vocab_size_(std::numeric_limits<Index>::max()) {
  for (const Operation& operation : body_) {
    std::visit([&](const auto& each) { each.check(*workspace_); }, operation);
    if (const Embed* embed = std::get_if<Embed>(&operation); embed && embed->table)
      vocab_size_ = std::min(vocab_size_, embed->table->outputs());
  }
}

void ForwardPass::run(const Step& step) const {
  for (const Operation& operation : body_) {
    if (const AddEmbedding* add = std::get_if<AddEmbedding>(&operation)) add->check(step);
    if (const Embed* embed = std::get_if<Embed>(&operation)) embed->check(step);
    if (const DeepStackFeatures* features = std::get_if<DeepStackFeatures>(&operation)) features->check(step);
  }
  for (Index group = 0; group < std::ssize(workspace_->pools); ++group) {
    workspace_->pools[group].prefault(step.queries(RowKind::kTokens, group), workspace_->device->pool);
  }
  // `linear` points to the next `Linear` operation after the current one. Until that operation begins, any thread that
  // has to wait prefetches its weights.
  const auto end = body_.end();
  for (auto operation = body_.begin(), linear = operation; operation != end; ++operation) {
    if (operation == linear) {
      linear = std::find_if(operation + 1, end, [](const Operation& each) { return std::get_if<Linear>(&each); });
      workspace_->device->pool.set_prefetch_hint(linear == end ? PrefetchHint{}
                                                               : std::get<Linear>(*linear).prefetch_hint());
    }
    std::visit([&](const auto& each) { each.run(*workspace_, step); }, *operation);
  }
}

CompiledModel::CompiledModel(WorkspaceRef workspace, std::vector<Operation> body, BufferRef hidden, MatrixRef head,
                             VectorRef bias, float cap)
    : pass_(std::move(workspace), std::move(body)),
      head_{hidden, head,    GatedActivation::kNone,
            bias,   nullptr, std::make_shared<Buffer>(kLogitRows, head->outputs(), RowKind::kLogits)},
      cap_(cap),
      samplers_(pass_.workspace().device->pool.threads(), Sampler(pass_.workspace().device->kernels, head->outputs())) {
  head_.check_inputs(pass_.workspace());
  require(cap >= 0, "the logits' cap must not be negative");
}

std::vector<SampledToken> CompiledModel::run(const Batch& batch, const std::vector<LogitsRequest>& requests) {
  const Step step = pass_.make_step(batch);
  for (const LogitsRequest& request : requests) request.check(head_.weight->outputs());

  const std::lock_guard lock(pass_.workspace().step_mutex);
  pass_.run(step);

  std::vector<SampledToken> results(requests.size());
  for (Index first = 0; first < std::ssize(requests); first += kLogitRows) {
    const Index rows = std::min(kLogitRows, std::ssize(requests) - first);
    head_.run_rows(pass_.workspace(), step, first, rows);
    pass_.workspace().device->pool.run(rows, [&](Index row, int thread) {
      const Index position = step.token(step.token_of_logits_row(first + row)).position + 1;
      if (cap_) pass_.workspace().device->kernels.soft_cap(head_.output->row(row), head_.output->width(), cap_);
      results[first + row] = samplers_[thread].sample(head_.output->row(row), requests[first + row], position);
    });
  }
  return results;
}

CompiledEmbedder::CompiledEmbedder(WorkspaceRef workspace, std::vector<Operation> body, BufferRef result)
    : pass_(std::move(workspace), std::move(body)), result_(std::move(result)) {
  require(result_->capacity() >= pass_.workspace().max_tokens, "a buffer has too few rows");
}

void CompiledEmbedder::run(const Batch& batch, std::span<float> rows) {
  const Step step = pass_.make_step(batch);
  const Index count = step.rows(result_->row_kind()), width = result_->width();
  require(std::ssize(rows) == count * width, "the output array does not have the result's size");
  const std::lock_guard lock(pass_.workspace().step_mutex);
  pass_.run(step);
  for_each_row(pass_.workspace(), count, kCheapRowsPerTask,
               [&](Index row, int) { std::copy_n(result_->row(row), width, &rows[row * width]); });
}

}  // namespace headrace
