#include "runtime/linear.h"

#include "runtime/low_rank.h"
#include "runtime/products.h"

namespace headrace {
namespace {

constexpr Index kTilesPerTask = 16;
constexpr Index kBytesPerTask = 96 << 10;  // this task's weights and the next one's stay in the level 2 cache
// With this many rows for each thread, threads divide the rows and not the weights. Each must then read all the
// weights, but activations stay in the cache of the core that made them.
constexpr Index kOwnRows = 96;

Tiles prepare(const Workspace& space, Arithmetic arithmetic, Rows input, Index rows, Index width) {
  const Index tiles = ceil_div(rows, arithmetic.tile_rows), row_bytes = operand_bytes(arithmetic.operand, width);
  std::byte* data = space.operands[static_cast<int>(arithmetic.operand)].reserve<std::byte>(rows * row_bytes);
  for_each_row(space, tiles, kCheapRowsPerTask / arithmetic.tile_rows, [&](Index tile, int) {
    const Index first = rows * tile / tiles;
    PrepareTask task{{}, rows * (tile + 1) / tiles - first, width, arithmetic.operand, data + first * row_bytes};
    for (Index i = 0; i < task.count; ++i) task.rows[i] = input.data + (first + i) * input.stride;
    space.device->kernels.prepare(task);
  });
  return {data, rows, tiles, row_bytes};
}

// A product, cut into tasks: groups of panels, each against blocks of tiles.
struct Work {
  MatmulTask whole;
  Index tiles, blocks, group;

  Work(const Workspace& space, const MatmulTask& product, Index parts)
      : whole(product), tiles(whole.end_tile - whole.first_tile), blocks(ceil_div(tiles, kTilesPerTask)) {
    const Index most = std::max<Index>(1, kBytesPerTask / (2 * whole.panel_bytes));
    group = whole.input.tiles > kTilesPerTask ? task_size(space, parts * whole.end_panel * blocks, 1, most)
            : tiles > 1                       ? 1
                                              : task_size(space, parts * whole.end_panel, 2, 4);
  }

  Index tasks() const { return ceil_div(whole.end_panel, group) * blocks; }

  MatmulTask task(Index index) const {
    MatmulTask part = whole;
    part.first_tile = whole.first_tile + tiles * (index % blocks) / blocks;
    part.end_tile = whole.first_tile + tiles * (index % blocks + 1) / blocks;
    part.first_panel = index / blocks * group;
    part.end_panel = std::min(part.first_panel + group, whole.end_panel);
    return part;
  }
};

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

void Linear::run(const Workspace& space, const Step& step) const {
  run_rows(space, step, 0, step.rows(input->extent()));
}

Foresight Linear::foresight() const {
  const auto address = [](const std::byte* panel) { return reinterpret_cast<std::uintptr_t>(panel); };
  const std::vector<BandRef>& bands = weight->bands();
  const bool gated = weight->gated();
  Foresight foresight;
  for (Index i = 0; i < std::min<Index>(gated ? 1 : std::ssize(bands), Foresight::kMostStrips); ++i) {
    const Band& band = *bands[i];
    const Index panels = strip_panels(band, gated);
    const std::byte* second = gated ? bands[1]->panel(0) : band.panel(panels);
    foresight.strips[i] = {address(band.panel(0)), address(second), panels * band.panel_bytes()};
  }
  return foresight;
}

void Linear::run_rows(const Workspace& space, const Step& step, Index first, Index rows) const {
  if (rows == 0) return;
  const Kernels& kernels = space.device->kernels;
  const std::span<const Index> slots = step.adapters(input->extent());
  const std::vector<const float*> addends =
      low_rank_addends(space, *weight, input->from(first), slots.empty() ? slots : slots.subspan(first, rows));

  const Band* up = weight->gated() ? weight->bands()[1].get() : nullptr;
  const auto bands = std::span(weight->bands()).first(up ? 1 : weight->bands().size());
  Tiles prepared[std::size(kOperandBytes)] = {};
  std::vector<Work> works;
  const Index threads = space.device->pool.threads(), shares = rows >= threads * kOwnRows ? threads : 1;
  works.reserve(shares * bands.size());
  Index tasks = 0;
  for (Index share = 0; share < shares; ++share) {
    Index column = 0;
    for (const BandRef& band : bands) {
      const Arithmetic arithmetic = kernels.arithmetic(band->format());
      Tiles& tiles = prepared[static_cast<int>(arithmetic.operand)];
      if (!tiles.data) tiles = prepare(space, arithmetic, input->from(first), rows, input->width());
      MatmulTask whole = product(kernels, tiles, *band, column, output->from(0), up);
      whole.first_tile = tiles.tiles * share / shares;
      whole.end_tile = tiles.tiles * (share + 1) / shares;
      whole.activation = activation;
      whole.bias = bias ? bias->data() : nullptr;
      whole.addends = addends.empty() ? nullptr : addends.data();
      whole.residual = residual ? residual->from(first) : Rows{};
      tasks += works.emplace_back(space, whole, shares * std::ssize(bands)).tasks();
      column += band->outputs();
    }
  }

  space.device->pool.run(tasks, [&](Index task, int) {
    auto work = works.begin();
    while (task >= work->tasks()) task -= (work++)->tasks();
    kernels.matmul(work->task(task));
  });
}

}  // namespace headrace
