#include "runtime/linear.h"

namespace headrace {
namespace {

constexpr Index kMatmulTilesPerTask = 16;
constexpr Index kMatmulBytesPerTask = 96 << 10;  // this task's weights and the next one's stay in the level 2 cache

}  // namespace

void Linear::check(const Workspace& space) const {
  check_inputs(space);
  require_shape(space, *output, input->extent(), weight->outputs());
}

void Linear::check_inputs(const Workspace& space) const {
  require_packed(space, *weight, activation != Activation::kNone);
  require_shape(space, *input, output->extent(), weight->inputs());
  require_size(bias, weight->outputs() * (weight->gated() ? 2 : 1));
  require(input != output, "a linear operation cannot overwrite its input");
  require(!(residual && weight->gated()), "a gated linear operation takes no residual");
  if (residual) require_shape(space, *residual, input->extent(), weight->outputs());
}

void Linear::run(const Workspace& space, const Step& step) const { run_rows(space, 0, step.rows(input->extent())); }

void Linear::run_rows(const Workspace& space, Index first, Index rows) const {
  if (rows == 0) return;
  const Kernels& kernels = space.device->kernels;
  const Index tiles = ceil_div(rows, kernels.tile_rows);
  const Index blocks = ceil_div(tiles, kMatmulTilesPerTask);
  const auto block_start = [&](Index block) { return std::min(rows, tiles * block / blocks * kernels.tile_rows); };
  const Index panels = weight->panel_count();
  const Index group = blocks > 1  ? task_size(space, panels * blocks, 1, kMatmulBytesPerTask / weight->panel_bytes())
                      : tiles > 1 ? 1
                                  : task_size(space, panels, 2, rows == 1 ? 4 : 2);

  space.device->pool.run(ceil_div(panels, group) * blocks, [&](Index task, int) {
    const Index row = block_start(task % blocks), panel = task / blocks * group;
    kernels.matmul({
        .input = input->from(first + row),
        .rows = block_start(task % blocks + 1) - row,
        .weights = weight->panels(),
        .first_panel = panel,
        .panel_count = std::min(group, panels - panel),
        .activation = activation,
        .outputs = weight->outputs(),
        .bias = bias ? bias->data() : nullptr,
        .residual = residual ? residual->from(first + row) : Rows{},
        .output = output->from(row),
    });
  });
}

}  // namespace headrace
