#include "runtime/program.h"

#include <algorithm>
#include <limits>

namespace headrace {
namespace {

// Scoring a prompt reads the logits of every token, which would take gigabytes at once.
constexpr Index kLogitRows = 48;

}  // namespace

Pass::Pass(Workspace space, std::vector<Operation> body)
    : space_(std::move(space)), body_(std::move(body)), vocabulary_(std::numeric_limits<Index>::max()) {
  for (const Operation& operation : body_) {
    std::visit([&](const auto& each) { each.check(space_); }, operation);
    if (const Embed* embed = std::get_if<Embed>(&operation))
      vocabulary_ = std::min(vocabulary_, embed->table->outputs());
  }
}

void Pass::run(const Step& step) const {
  for (const Operation& operation : body_) {
    if (const AddEmbedding* add = std::get_if<AddEmbedding>(&operation)) add->check(step);
  }
  space_.kv.touch(step.queries(Extent::kTokens), space_.device->pool);
  const auto end = body_.end();
  for (auto operation = body_.begin(), linear = operation; operation != end; ++operation) {
    if (operation == linear) {
      linear = std::find_if(operation + 1, end, [](const Operation& each) { return std::get_if<Linear>(&each); });
      space_.device->pool.foresee(linear == end ? Foresight{} : std::get<Linear>(*linear).foresight());
    }
    std::visit([&](const auto& each) { each.run(space_, step); }, *operation);
  }
}

Program::Program(Workspace space, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias)
    : pass_(std::move(space), std::move(body)),
      head_{hidden, head,    Activation::kNone,
            bias,   nullptr, std::make_shared<Buffer>(kLogitRows, head->outputs(), Extent::kReadouts)},
      samplers_(pass_.space().device->pool.threads(), Sampler(pass_.space().device->kernels, head->outputs())) {
  head_.check_inputs(pass_.space());
}

std::vector<Reading> Program::run(const Batch& batch, const std::vector<Readout>& readouts) {
  const Step step = pass_.read(batch);
  for (const Readout& readout : readouts) readout.check(head_.weight->outputs());

  const std::lock_guard lock(one_step_);
  pass_.run(step);

  std::vector<Reading> readings(readouts.size());
  for (Index first = 0; first < std::ssize(readouts); first += kLogitRows) {
    const Index rows = std::min(kLogitRows, std::ssize(readouts) - first);
    head_.run_rows(pass_.space(), step, first, rows);
    pass_.space().device->pool.run(rows, [&](Index row, int thread) {
      const Index position = step.token(step.readout_row(first + row)).position + 1;
      readings[first + row] = samplers_[thread].read(head_.output->row(row), readouts[first + row], position);
    });
  }
  return readings;
}

Embedder::Embedder(Workspace space, std::vector<Operation> body, BufferRef result)
    : pass_(std::move(space), std::move(body)), result_(std::move(result)) {
  require(result_->extent() == Extent::kReadouts, "a pass that embeds must pool");
  require(result_->capacity() >= pass_.space().token_limit, "a buffer has too few rows");
}

std::vector<float> Embedder::run(const Batch& batch) {
  const Step step = pass_.read(batch);
  const std::lock_guard lock(one_step_);
  pass_.run(step);
  std::vector<float> rows;
  for (Index row = 0; row < step.rows(Extent::kReadouts); ++row) {
    rows.insert(rows.end(), result_->row(row), result_->row(row) + result_->width());
  }
  return rows;
}

}  // namespace headrace
