#include "runtime/program.h"

#include <algorithm>
#include <limits>

namespace headrace {
namespace {

// Scoring a prompt reads the logits of every token, which would take gigabytes at once.
constexpr Index kLogitRows = 48;

}  // namespace

Program::Program(Workspace space, std::vector<Operation> body, BufferRef hidden, MatrixRef head, VectorRef bias)
    : space_(std::move(space)),
      body_(std::move(body)),
      head_{hidden, head,    Activation::kNone,
            bias,   nullptr, std::make_shared<Buffer>(kLogitRows, head->outputs(), Extent::kReadouts)},
      input_vocabulary_(std::numeric_limits<Index>::max()),
      samplers_(space_.device->pool.threads(), Sampler(space_.device->kernels, head->outputs())) {
  head_.check_inputs(space_);
  for (const Operation& operation : body_) {
    std::visit([&](const auto& each) { each.check(space_); }, operation);
    if (const Embed* embed = std::get_if<Embed>(&operation)) {
      input_vocabulary_ = std::min(input_vocabulary_, embed->table->outputs());
    }
  }
}

std::vector<Reading> Program::run(const Batch& batch, const std::vector<Readout>& readouts) {
  const Step step(batch, space_.kv, space_.token_limit, input_vocabulary_);
  for (const Readout& readout : readouts) readout.check(head_.weight->outputs());

  const std::lock_guard lock(one_step_);
  for (const Operation& operation : body_) std::visit([&](const auto& each) { each.run(space_, step); }, operation);

  std::vector<Reading> readings(readouts.size());
  for (Index first = 0; first < std::ssize(readouts); first += kLogitRows) {
    const Index rows = std::min(kLogitRows, std::ssize(readouts) - first);
    head_.run_rows(space_, first, rows);
    space_.device->pool.run(rows, [&](Index row, int thread) {
      const Index position = step.token(step.readout_row(first + row)).position + 1;
      readings[first + row] = samplers_[thread].read(head_.output->row(row), readouts[first + row], position);
    });
  }
  return readings;
}

}  // namespace headrace
