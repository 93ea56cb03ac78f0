// Describes products to the matmul kernels, and shares them out among the threads.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

inline Index operand_bytes(Operand operand, Index width) {
  return ceil_div(width, kBlockDepth) * kOperandBytes[static_cast<int>(operand)];
}

// In the first strip: a whole gate, or half of any other band.
inline Index strip_panels(const Band& band, bool gate) {
  return gate ? band.panel_count() : ceil_div(band.panel_count(), 2);
}

// All of `input` times `band`, into the columns from `column`. With `up`, the band is a gate.
inline MatmulTask product(const Kernels& kernels, Tiles input, const Band& band, Index column, Rows output,
                          const Band* up = nullptr) {
  const Index panels = strip_panels(band, up), end = column + band.outputs();
  const Index middle = std::min(end, column + panels * kernels.lanes);
  const Strip second = up ? Strip{up->panel(0), end, end + up->outputs()} : Strip{band.panel(panels), middle, end};
  return {
      .input = input,
      .first_tile = 0,
      .end_tile = input.tiles,
      .format = band.format(),
      .panel_bytes = band.panel_bytes(),
      .strips = {{band.panel(0), column, middle}, second},
      .first_panel = 0,
      .end_panel = panels,
      .activation = Activation::kNone,
      .bias = nullptr,
      .addends = nullptr,
      .residual = {},
      .output = output,
  };
}

// Converts each run of the rows, from one bound to the next, into tiles of its own. They last until the next call.
std::vector<Tiles> prepare_runs(const Workspace& space, Arithmetic arithmetic, std::span<const float* const> rows,
                                std::span<const Index> bounds, Index width);

// Runs `count` products in one loop.
class Products {
 public:
  Products(const Workspace& space, Index count) : space_(space), count_(count) { works_.reserve(count); }

  void add(const MatmulTask& whole);
  void run() const;

 private:
  // A product, cut into tasks: groups of panels, each against blocks of tiles.
  struct Work {
    MatmulTask whole;
    Index blocks, group, first_task;
  };

  const Workspace& space_;
  Index count_, tasks_ = 0;
  std::vector<Work> works_;
};

}  // namespace headrace
