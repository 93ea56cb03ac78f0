#include "runtime/matmul_batch.h"

namespace headrace {
namespace {

constexpr Index kTilesPerTask = 16;
constexpr Index kBytesPerTask = 96 << 10;  // this task's weights and the next one's stay in the level 2 cache

}  // namespace

std::vector<Tiles> prepare_groups(const Workspace& workspace, MatmulConfig config, std::span<const float* const> rows,
                                  std::span<const Index> bounds, Index width) {
  const Index row_bytes = operand_bytes(config.operand, width);
  std::byte* data = workspace.operands[static_cast<int>(config.operand)].reserve<std::byte>(bounds.back() * row_bytes);
  std::vector<Tiles> groups;
  std::vector<Index> tile_bounds = {0};
  for (Index group = 0; group + 1 < std::ssize(bounds); ++group) {
    const Index first = bounds[group], count = bounds[group + 1] - first, tiles = ceil_div(count, config.tile_rows);
    groups.push_back({data + first * row_bytes, count, tiles, row_bytes});
    for (Index tile = 1; tile <= tiles; ++tile) tile_bounds.push_back(first + count * tile / tiles);
  }
  for_each_row(workspace, std::ssize(tile_bounds) - 1, kCheapRowsPerTask / config.tile_rows, [&](Index tile, int) {
    const Index first = tile_bounds[tile];
    PrepareTask task{{}, tile_bounds[tile + 1] - first, width, config.operand, data + first * row_bytes};
    std::copy_n(&rows[first], task.count, task.rows);
    workspace.device->kernels.prepare(task);
  });
  return groups;
}

void MatmulBatch::add(const MatmulTask& matmul) {
  const Index tiles = matmul.end_tile - matmul.first_tile, blocks = ceil_div(tiles, kTilesPerTask);
  const Index max_panels = std::max<Index>(1, kBytesPerTask / (2 * matmul.panel_bytes)),
              panels = count_ * matmul.end_panel;
  // Chooses how many panels one task multiplies. With many tiles, it is as many as stay in cache while the tiles reuse
  // them. With a few tiles, it is one. A single tile streams each weight once, so its tasks can be longer.
  const Index panels_per_task = matmul.input.tiles > kTilesPerTask
                                    ? task_size(workspace_, panels * blocks, 1, max_panels)
                                : tiles > 1 ? 1
                                            : task_size(workspace_, panels, 2, std::max<Index>(4, 2 * max_panels));
  entries_.push_back({matmul, blocks, panels_per_task, tasks_});
  tasks_ += ceil_div(matmul.end_panel, panels_per_task) * blocks;
}

void MatmulBatch::run() const {
  workspace_.device->pool.run(tasks_, [&](Index task, int) {
    // The task belongs to the last matmul that starts at or before it.
    const Entry& entry = std::ranges::upper_bound(entries_, task, {}, &Entry::first_task)[-1];
    const Index index = task - entry.first_task, tiles = entry.matmul.end_tile - entry.matmul.first_tile;
    MatmulTask part = entry.matmul;
    part.first_tile = entry.matmul.first_tile + tiles * (index % entry.blocks) / entry.blocks;
    part.end_tile = entry.matmul.first_tile + tiles * (index % entry.blocks + 1) / entry.blocks;
    part.first_panel = index / entry.blocks * entry.panels_per_task;
    part.end_panel = std::min(part.first_panel + entry.panels_per_task, entry.matmul.end_panel);
    workspace_.device->kernels.matmul(part);
  });
}

}  // namespace headrace
