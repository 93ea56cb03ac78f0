#include "runtime/products.h"

namespace headrace {
namespace {

constexpr Index kTilesPerTask = 16;
constexpr Index kBytesPerTask = 96 << 10;  // this task's weights and the next one's stay in the level 2 cache

}  // namespace

std::vector<Tiles> prepare_runs(const Workspace& space, Arithmetic arithmetic, std::span<const float* const> rows,
                                std::span<const Index> bounds, Index width) {
  const Index row_bytes = operand_bytes(arithmetic.operand, width);
  std::byte* data = space.operands[static_cast<int>(arithmetic.operand)].reserve<std::byte>(bounds.back() * row_bytes);
  std::vector<Tiles> runs;
  std::vector<Index> tile_bounds = {0};
  for (Index run = 0; run + 1 < std::ssize(bounds); ++run) {
    const Index first = bounds[run], count = bounds[run + 1] - first, tiles = ceil_div(count, arithmetic.tile_rows);
    runs.push_back({data + first * row_bytes, count, tiles, row_bytes});
    for (Index tile = 1; tile <= tiles; ++tile) tile_bounds.push_back(first + count * tile / tiles);
  }
  for_each_row(space, std::ssize(tile_bounds) - 1, kCheapRowsPerTask / arithmetic.tile_rows, [&](Index tile, int) {
    const Index first = tile_bounds[tile];
    PrepareTask task{{}, tile_bounds[tile + 1] - first, width, arithmetic.operand, data + first * row_bytes};
    std::copy_n(&rows[first], task.count, task.rows);
    space.device->kernels.prepare(task);
  });
  return runs;
}

void Products::add(const MatmulTask& whole) {
  const Index tiles = whole.end_tile - whole.first_tile, blocks = ceil_div(tiles, kTilesPerTask);
  const Index most = std::max<Index>(1, kBytesPerTask / (2 * whole.panel_bytes)), panels = count_ * whole.end_panel;
  const Index group = whole.input.tiles > kTilesPerTask ? task_size(space_, panels * blocks, 1, most)
                      : tiles > 1                       ? 1
                                                        : task_size(space_, panels, 2, std::max<Index>(4, 2 * most));
  works_.push_back({whole, blocks, group, tasks_});
  tasks_ += ceil_div(whole.end_panel, group) * blocks;
}

void Products::run() const {
  space_.device->pool.run(tasks_, [&](Index task, int) {
    const Work& work = std::ranges::upper_bound(works_, task, {}, &Work::first_task)[-1];
    const Index index = task - work.first_task, tiles = work.whole.end_tile - work.whole.first_tile;
    MatmulTask part = work.whole;
    part.first_tile = work.whole.first_tile + tiles * (index % work.blocks) / work.blocks;
    part.end_tile = work.whole.first_tile + tiles * (index % work.blocks + 1) / work.blocks;
    part.first_panel = index / work.blocks * work.group;
    part.end_panel = std::min(part.first_panel + work.group, work.whole.end_panel);
    space_.device->kernels.matmul(part);
  });
}

}  // namespace headrace
