#include "runtime/program.h"

#include <algorithm>
#include <limits>

namespace headrace {
namespace {

// Scoring a prompt reads the logits of every token, which would take gigabytes at once.
constexpr Index kLogitRows = 48;

}  // namespace

Pass::Pass(WorkspaceRef space, std::vector<Operation> body)
    : space_(std::move(space)), body_(std::move(body)), vocabulary_(std::numeric_limits<Index>::max()) {
  for (const Operation& operation : body_) {
    std::visit([&](const auto& each) { each.check(*space_); }, operation);
    if (const Embed* embed = std::get_if<Embed>(&operation); embed && embed->table)
      vocabulary_ = std::min(vocabulary_, embed->table->outputs());
  }
}

void Pass::run(const Step& step) const {
  for (const Operation& operation : body_) {
    if (const AddEmbedding* add = std::get_if<AddEmbedding>(&operation)) add->check(step);
    if (const Embed* embed = std::get_if<Embed>(&operation)) embed->check(step);
  }
  for (Index group = 0; group < std::ssize(space_->pools); ++group) {
    space_->pools[group].touch(step.queries(Extent::kTokens, group), space_->device->pool);
  }
  const auto end = body_.end();
  for (auto operation = body_.begin(), linear = operation; operation != end; ++operation) {
    if (operation == linear) {
      linear = std::find_if(operation + 1, end, [](const Operation& each) { return std::get_if<Linear>(&each); });
      space_->device->pool.foresee(linear == end ? Foresight{} : std::get<Linear>(*linear).foresight());
    }
    std::visit([&](const auto& each) { each.run(*space_, step); }, *operation);
  }
}

Program::Program(WorkspaceRef space, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias,
                 float cap)
    : pass_(std::move(space), std::move(body)),
      head_{hidden, head,    Activation::kNone,
            bias,   nullptr, std::make_shared<Buffer>(kLogitRows, head->outputs(), Extent::kReadouts)},
      cap_(cap),
      samplers_(pass_.space().device->pool.threads(), Sampler(pass_.space().device->kernels, head->outputs())) {
  head_.check_inputs(pass_.space());
  require(cap >= 0, "the logits' cap must be positive");
}

std::vector<Reading> Program::run(const Batch& batch, const std::vector<Readout>& readouts) {
  const Step step = pass_.read(batch);
  for (const Readout& readout : readouts) readout.check(head_.weight->outputs());

  const std::lock_guard lock(pass_.space().one_step);
  pass_.run(step);

  std::vector<Reading> readings(readouts.size());
  for (Index first = 0; first < std::ssize(readouts); first += kLogitRows) {
    const Index rows = std::min(kLogitRows, std::ssize(readouts) - first);
    head_.run_rows(pass_.space(), step, first, rows);
    pass_.space().device->pool.run(rows, [&](Index row, int thread) {
      const Index position = step.token(step.readout_row(first + row)).position + 1;
      if (cap_) pass_.space().device->kernels.soft_cap(head_.output->row(row), head_.output->width(), cap_);
      readings[first + row] = samplers_[thread].read(head_.output->row(row), readouts[first + row], position);
    });
  }
  return readings;
}

Embedder::Embedder(WorkspaceRef space, std::vector<Operation> body, BufferRef result)
    : pass_(std::move(space), std::move(body)), result_(std::move(result)) {
  require(result_->capacity() >= pass_.space().token_limit, "a buffer has too few rows");
}

void Embedder::run(const Batch& batch, std::span<float> rows) {
  const Step step = pass_.read(batch);
  const Index count = step.rows(result_->extent()), width = result_->width();
  require(std::ssize(rows) == count * width, "the room for the result is not of its size");
  const std::lock_guard lock(pass_.space().one_step);
  pass_.run(step);
  for_each_row(pass_.space(), count, kCheapRowsPerTask,
               [&](Index row, int) { std::copy_n(result_->row(row), width, &rows[row * width]); });
}

}  // namespace headrace
