#include "runtime/linear.h"

#include "runtime/lora.h"
#include "runtime/matmul_batch.h"

namespace headrace {
namespace {

// With at least this many rows for each thread, the threads divide a matmul's activation rows between them instead of
// its weights. Every thread must then read all the weights, but the activations stay in the cache of the core that
// produced them.
constexpr Index kMinRowsPerThread = 96;
constexpr Index kHeadTilesPerTask = 8;

PrepareTask tile_of(const Tiles& tiles, Index tile, Operand operand, Rows input, Index width) {
  const Index first = tiles.rows * tile / tiles.tiles, count = tiles.rows * (tile + 1) / tiles.tiles - first;
  PrepareTask task{{}, count, width, operand, tiles.data + first * tiles.row_bytes};
  for (Index i = 0; i < count; ++i) task.rows[i] = input.data + (first + i) * input.stride;
  return task;
}

Tiles prepare(const Workspace& workspace, MatmulConfig config, Rows input, Index rows, Index width) {
  const Index tiles = ceil_div(rows, config.tile_rows), row_bytes = operand_bytes(config.operand, width);
  std::byte* data = workspace.operands[static_cast<int>(config.operand)].reserve<std::byte>(rows * row_bytes);
  const Tiles prepared{data, rows, tiles, row_bytes};
  for_each_row(workspace, tiles, kCheapRowsPerTask / config.tile_rows, [&](Index tile, int) {
    workspace.device->kernels.prepare(tile_of(prepared, tile, config.operand, input, width));
  });
  return prepared;
}

}  // namespace

void Linear::check(const Workspace& workspace) const {
  check_inputs(workspace);
  require_shape(workspace, *output, input->row_kind(), weight->outputs());
}

void Linear::check_inputs(const Workspace& workspace) const {
  require_packed(workspace, *weight, activation != GatedActivation::kNone);
  require_shape(workspace, *input, output->row_kind(), weight->inputs());
  require_size(bias, weight->outputs() * (weight->gated() ? 2 : 1));
  require(input != output, "a linear operation cannot overwrite its input");
  require(!(residual && weight->gated()), "a gated linear operation takes no residual");
  if (residual) require_shape(workspace, *residual, input->row_kind(), weight->outputs());
}

void Linear::run(const Workspace& workspace, const Step& step) const {
  run_rows(workspace, step, 0, step.rows(input->row_kind()));
}

PrefetchHint Linear::prefetch_hint() const {
  const auto address = [](const std::byte* panel) { return reinterpret_cast<std::uintptr_t>(panel); };
  const std::vector<PackedWeightRef>& parts = weight->parts();
  const bool gated = weight->gated();
  PrefetchHint hint;
  for (Index i = 0; i < std::min<Index>(gated ? 1 : std::ssize(parts), PrefetchHint::kMaxStrips); ++i) {
    const PackedWeight& part = *parts[i];
    const Index panels = strip_panels(part, gated);
    const std::byte* second = gated ? parts[1]->panel(0) : part.panel(panels);
    hint.strips[i] = {address(part.panel(0)), address(second), panels * part.panel_bytes()};
  }
  return hint;
}

void Linear::run_rows(const Workspace& workspace, const Step& step, Index first, Index rows) const {
  if (rows == 0) return;
  const Kernels& kernels = workspace.device->kernels;
  const std::span<const Index> slots = step.lora_slots(input->row_kind());
  const std::vector<const float*> terms =
      lora_terms(workspace, *weight, input->from(first), slots.empty() ? slots : slots.subspan(first, rows));

  Tiles prepared[std::size(kOperandBytes)] = {};
  const Index threads = workspace.device->pool.threads(), shares = rows >= threads * kMinRowsPerThread ? threads : 1;
  for (const MatmulPass pass : weight->passes()) {
    const auto [parts, up] = weights_of_pass(*weight, pass);
    MatmulBatch matmuls(workspace, shares * std::ssize(parts));
    for (Index share = 0; share < shares; ++share) {
      Index column = 0;
      for (const PackedWeightRef& part : parts) {
        const MatmulConfig config = kernels.matmul_config(part->format());
        Tiles& tiles = prepared[static_cast<int>(config.operand)];
        if (!tiles.data) tiles = prepare(workspace, config, input->from(first), rows, input->width());
        MatmulTask task = matmul_task(kernels, tiles, *part, column, output->from(0), up);
        task.first_tile = tiles.tiles * share / shares;
        task.end_tile = tiles.tiles * (share + 1) / shares;
        task.pass = pass;
        task.activation = activation;
        task.bias = bias ? bias->data() : nullptr;
        task.lora_terms = terms.empty() ? nullptr : terms.data();
        task.residual = residual ? residual->from(first) : Rows{};
        matmuls.add(task);
        column += part->outputs();
      }
    }
    matmuls.run();
  }
}

void HeadLinear::check(const Workspace& workspace) const {
  const std::vector<PackedWeightRef>& heads = weight->parts();
  require_packed(workspace, *weight, false);
  for (const PackedWeightRef& head : heads)
    require(head->same_layout(*heads[0]), "the heads must have one shape and one format");
  require_shape(workspace, *input, output->row_kind(), std::ssize(heads) * weight->inputs());
  require_shape(workspace, *output, input->row_kind(), weight->outputs());
  require(input != output, "a linear operation cannot overwrite its input");
}

void HeadLinear::run(const Workspace& workspace, const Step& step) const {
  const Kernels& kernels = workspace.device->kernels;
  const std::vector<PackedWeightRef>& heads = weight->parts();
  const MatmulConfig config = kernels.matmul_config(heads[0]->format());
  const Index rows = step.rows(input->row_kind()), width = weight->inputs();
  const Index max_rows = kHeadTilesPerTask * config.tile_rows, runs = ceil_div(rows, max_rows);
  const Index row_bytes = operand_bytes(config.operand, width);
  std::byte* scratch = workspace.operands[static_cast<int>(config.operand)].reserve<std::byte>(
      workspace.device->pool.threads() * max_rows * row_bytes);
  workspace.device->pool.run(std::ssize(heads) * runs, [&](Index task, int thread) {
    const Index head = task / runs, first = task % runs * max_rows, count = std::min(max_rows, rows - first);
    const Tiles tiles{scratch + thread * max_rows * row_bytes, count, ceil_div(count, config.tile_rows), row_bytes};
    for (Index tile = 0; tile < tiles.tiles; ++tile) {
      kernels.prepare(tile_of(tiles, tile, config.operand, input->from(first, head * width), width));
    }
    kernels.matmul(matmul_task(kernels, tiles, *heads[head], head * heads[0]->outputs(), output->from(first)));
  });
}

}  // namespace headrace
