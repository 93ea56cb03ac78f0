#include "runtime/elementwise.h"

namespace headrace {
namespace {

void require_same_shape(const Workspace& workspace, const Buffer& input, const Buffer& output) {
  require_shape(workspace, input, output.row_kind(), output.width());
  require_shape(workspace, output, input.row_kind(), input.width());
}

// Calls `body(row)` for each of the step's rows of `output`.
template <class Body>
void for_each_output_row(const Workspace& workspace, const Step& step, const Buffer& output, const Body& body) {
  for_each_row(workspace, step.rows(output.row_kind()), kCheapRowsPerTask, [&](Index row, int) { body(row); });
}

}  // namespace

void Activate::check(const Workspace& workspace) const { require_same_shape(workspace, *input, *output); }

void Activate::run(const Workspace& workspace, const Step& step) const {
  for_each_output_row(workspace, step, *output, [&](Index row) {
    workspace.device->kernels.activate(input->row(row), input->width(), activation, output->row(row));
  });
}

void ApplyGate::check(const Workspace& workspace) const {
  require_same_shape(workspace, *input, *output);
  require_shape(workspace, *gate, input->row_kind(), gate->width() == 1 ? 1 : input->width());
}

void ApplyGate::run(const Workspace& workspace, const Step& step) const {
  for_each_output_row(workspace, step, *output, [&](Index row) {
    workspace.device->kernels.apply_gate(input->row(row), input->width(), {gate->row(row), gate->width() == 1},
                                         activation, output->row(row));
  });
}

void ScaleAdd::check(const Workspace& workspace) const {
  require_same_shape(workspace, *input, *output);
  if (residual) require_same_shape(workspace, *residual, *output);
  if (scale->size() != 1) require_size(scale, input->width());
}

void ScaleAdd::run(const Workspace& workspace, const Step& step) const {
  for_each_output_row(workspace, step, *output, [&](Index row) {
    workspace.device->kernels.scale_add(input->row(row), input->width(), {scale->data(), scale->size() == 1},
                                        residual ? residual->row(row) : nullptr, output->row(row));
  });
}

void Clamp::check(const Workspace& workspace) const {
  require_same_shape(workspace, *input, *output);
  require_size(bounds, 2);
}

void Clamp::run(const Workspace& workspace, const Step& step) const {
  const float low = bounds->data()[0], high = bounds->data()[1];
  for_each_output_row(workspace, step, *output, [&](Index row) {
    workspace.device->kernels.clamp_row(input->row(row), input->width(), low, high, output->row(row));
  });
}

void SliceColumns::check(const Workspace& workspace) const {
  require_shape(workspace, *input, output->row_kind(), input->width());
  require_shape(workspace, *output, input->row_kind(), output->width());
  require(start >= 0 && start <= input->width() - output->width(), "a slice's columns are out of range");
  require(input != output, "slicing cannot overwrite its input");
}

void SliceColumns::run(const Workspace& workspace, const Step& step) const {
  for_each_output_row(workspace, step, *output,
                      [&](Index row) { std::copy_n(input->row(row) + start, output->width(), output->row(row)); });
}

void ConcatColumns::check(const Workspace& workspace) const {
  Index width = 0;
  for (const BufferRef& part : parts) {
    require(part && part != output, "concatenation needs inputs that are not its output");
    require_shape(workspace, *part, output->row_kind(), part->width());
    width += part->width();
  }
  require_shape(workspace, *output, output->row_kind(), width);
}

void ConcatColumns::run(const Workspace& workspace, const Step& step) const {
  for_each_output_row(workspace, step, *output, [&](Index row) {
    float* next = output->row(row);
    for (const BufferRef& part : parts) next = std::copy_n(part->row(row), part->width(), next);
  });
}

}  // namespace headrace
