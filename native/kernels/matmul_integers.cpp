// Matmul of integer weights and int8 activations, in the terms of matmul.h (block, tile, panel and strip). A block's
// products are summed exactly, in integers. Blocks are then scaled and added in the order of the inputs, so the shape
// of a tile, and a row's position in it, cannot change a result.
#include "kernels/matmul_tiles.h"

namespace headrace::HEADRACE_ISA {
namespace {

// A tile multiplies one panel of each of the two strips.
constexpr int kWidth = 2;

// Multiplies the part of a block that shares scale number `ScaleIndex`, and adds the scaled products to `sums`. That
// part is the whole block, except with 6-bit weights, which have a scale for each half.
template <class Weights, int TileRows, int ScaleIndex>
HEADRACE_INLINE void add_sub_block(const std::byte* const (&panels)[kWidth], Index at, const Int8Block* operands,
                                   Floats (&sums)[TileRows][kWidth]) {
  using Dot = ByteDot<Weights::kBits>;
  constexpr int kSteps = kIntegerSteps / Weights::kScales;
  // The weights are stored unsigned, so each dot product is too large by the zero point times the sum of the
  // activations. Returns what a row must add to cancel that, apart from what `Dot` subtracts itself.
  const auto correction = [&](int row) __attribute__((always_inline)) {
    const Ints half = splat_int32(&operands[row].neg_half_sum), whole = splat_int32(&operands[row].neg_sum);
    return (Weights::kScales == 1 ? whole
            : ScaleIndex == 0     ? half
                                  : whole - half) *
           (Weights::kZeroPoint - Dot::kZeroPoint);
  };

  Ints dots[TileRows][kWidth];
  HEADRACE_UNROLL
  for (int row = 0; row < TileRows; ++row) dots[row][0] = dots[row][1] = Dot::init_sums(correction(row));
  HEADRACE_UNROLL
  for (int step = ScaleIndex * kSteps; step < (ScaleIndex + 1) * kSteps; ++step) {
    const Ints codes[kWidth] = {Weights::codes(panels[0] + at, step), Weights::codes(panels[1] + at, step)};
    HEADRACE_UNROLL
    for (int row = 0; row < TileRows; ++row) {
      const Ints values = splat_int32(operands[row].values + 4 * step);
      HEADRACE_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        dots[row][v] = Dot::add(dots[row][v], codes[v], values);
        prevent_reassociation(dots[row][v]);
      }
    }
  }

  HEADRACE_UNROLL
  for (int v = 0; v < kWidth; ++v) {
    const Floats scale = Weights::scale(panels[v] + at, ScaleIndex);
    HEADRACE_UNROLL
    for (int row = 0; row < TileRows; ++row) {
      const Floats products = to_floats(Dot::finish_sums(dots[row][v], correction(row)));
      Floats sum = multiply_add(products, scale * operands[row].scale, sums[row][v]);
      if constexpr (Weights::kOffsets)
        sum = multiply_add(Weights::offset(panels[v] + at), splat(operands[row].sum), sum);
      sums[row][v] = sum;
    }
  }
}

template <class Weights, int TileRows>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, const MatmulTile& tile) {
  const std::byte* const panels[kWidth] = {panel_of(task, 0, tile.panel), panel_of(task, 1, tile.panel)};
  const Int8Block* operands = reinterpret_cast<const Int8Block*>(tile.rows);
  const Index end = task.panel_bytes, prefetch_rate = tile.prefetch_rate;
  Floats sums[TileRows][kWidth];
  HEADRACE_UNROLL
  for (int row = 0; row < TileRows; ++row) sums[row][0] = sums[row][1] = Floats{};
  for (Index at = 0, prefetch_offset = tile.prefetch_offset; at < end; at += Weights::kBytes, operands += TileRows) {
    // The empty assembly statement makes the compiler keep `sums` in memory, which leaves the registers to the integer
    // dot products.
    asm volatile("" : : "r"(sums) : "memory");
    prefetch_weights<Weights::kBytes>(panels, prefetch_offset, prefetch_rate);
    add_sub_block<Weights, TileRows, 0>(panels, at, operands, sums);
    if constexpr (Weights::kScales == 2) add_sub_block<Weights, TileRows, 1>(panels, at, operands, sums);
  }
  epilogue(task, reinterpret_cast<const float*>(sums), kWidth * kLanes, tile.first_row, TileRows, tile.panel);
}

}  // namespace

void multiply_integers(const MatmulTask& task) {
  with_integer_format(task.format, [&]<class Weights>(Weights) {
    for_each_matmul_tile<kIntegerTileRows>(task, [&]<int TileRows>(Constant<TileRows>, const MatmulTile& tile) {
      // `for_each_matmul_tile` needs the number of panels that were multiplied in each strip, which is always 1 here.
      return multiply_tile<Weights, TileRows>(task, tile), 1;
    });
  });
}

}  // namespace headrace::HEADRACE_ISA
