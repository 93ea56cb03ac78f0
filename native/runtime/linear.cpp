#include "runtime/linear.h"

#include "runtime/low_rank.h"
#include "runtime/products.h"

namespace headrace {
namespace {

// With this many rows for each thread, threads divide the rows and not the weights. Each must then read all the
// weights, but activations stay in the cache of the core that made them.
constexpr Index kOwnRows = 96;
constexpr Index kHeadTiles = 8;  // in one task

PrepareTask tile_of(const Tiles& tiles, Index tile, Operand operand, Rows input, Index width) {
  const Index first = tiles.rows * tile / tiles.tiles, count = tiles.rows * (tile + 1) / tiles.tiles - first;
  PrepareTask task{{}, count, width, operand, tiles.data + first * tiles.row_bytes};
  for (Index i = 0; i < count; ++i) task.rows[i] = input.data + (first + i) * input.stride;
  return task;
}

Tiles prepare(const Workspace& space, Arithmetic arithmetic, Rows input, Index rows, Index width) {
  const Index tiles = ceil_div(rows, arithmetic.tile_rows), row_bytes = operand_bytes(arithmetic.operand, width);
  std::byte* data = space.operands[static_cast<int>(arithmetic.operand)].reserve<std::byte>(rows * row_bytes);
  const Tiles prepared{data, rows, tiles, row_bytes};
  for_each_row(space, tiles, kCheapRowsPerTask / arithmetic.tile_rows, [&](Index tile, int) {
    space.device->kernels.prepare(tile_of(prepared, tile, arithmetic.operand, input, width));
  });
  return prepared;
}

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
  const Index threads = space.device->pool.threads(), shares = rows >= threads * kOwnRows ? threads : 1;
  Products products(space, shares * std::ssize(bands));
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
      products.add(whole);
      column += band->outputs();
    }
  }
  products.run();
}

void HeadLinear::check(const Workspace& space) const {
  const std::vector<BandRef>& heads = weight->bands();
  require_packed(space, *weight, false);
  for (const BandRef& head : heads)
    require(head->stands_in_for(*heads[0]), "the heads must have one shape and one format");
  require_shape(space, *input, output->extent(), std::ssize(heads) * weight->inputs());
  require_shape(space, *output, input->extent(), weight->outputs());
  require(input != output, "a linear operation cannot overwrite its input");
}

void HeadLinear::run(const Workspace& space, const Step& step) const {
  const Kernels& kernels = space.device->kernels;
  const std::vector<BandRef>& heads = weight->bands();
  const Arithmetic arithmetic = kernels.arithmetic(heads[0]->format());
  const Index rows = step.rows(input->extent()), width = weight->inputs();
  const Index most = kHeadTiles * arithmetic.tile_rows, runs = ceil_div(rows, most);
  const Index row_bytes = operand_bytes(arithmetic.operand, width);
  std::byte* scratch = space.operands[static_cast<int>(arithmetic.operand)].reserve<std::byte>(
      space.device->pool.threads() * most * row_bytes);
  space.device->pool.run(std::ssize(heads) * runs, [&](Index task, int thread) {
    const Index head = task / runs, first = task % runs * most, count = std::min(most, rows - first);
    const Tiles tiles{scratch + thread * most * row_bytes, count, ceil_div(count, arithmetic.tile_rows), row_bytes};
    for (Index tile = 0; tile < tiles.tiles; ++tile) {
      kernels.prepare(tile_of(tiles, tile, arithmetic.operand, input->from(first, head * width), width));
    }
    kernels.matmul(product(kernels, tiles, *heads[head], head * heads[0]->outputs(), output->from(first)));
  });
}

}  // namespace headrace
