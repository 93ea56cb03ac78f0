// Describes products to the matmul kernels.
#pragma once

#include "runtime/band.h"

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

}  // namespace headrace
