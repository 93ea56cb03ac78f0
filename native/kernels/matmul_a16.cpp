// Matmul of quantized weights and int16 activations. As in matmul_integers.cpp, a block's products are summed exactly,
// and blocks are added in the order of the inputs. matmul.h defines block, tile, panel and strip.
#include "kernels/formats_a16.h"
#include "kernels/matmul_tiles.h"

namespace headrace::HEADRACE_ISA {
namespace {

// A tile multiplies one panel of each of the two strips.
constexpr int kWidth = 2;

template <class Weights, int TileRows>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, const MatmulTile& tile) {
  const std::byte* const panels[kWidth] = {panel_of(task, 0, tile.panel), panel_of(task, 1, tile.panel)};
  const Int16Block* operands = reinterpret_cast<const Int16Block*>(tile.rows);
  const Index end = task.panel_bytes, prefetch_rate = tile.prefetch_rate;
  Floats sums[TileRows][kWidth] = {};
  for (Index at = 0, prefetch_offset = tile.prefetch_offset; at < end; at += Weights::kBytes, operands += TileRows) {
    prefetch_weights<Weights::kBytes>(panels, prefetch_offset, prefetch_rate);
    int16::PairTile<TileRows, kWidth> dots;
    HEADRACE_UNROLL
    for (int step = 0; step < kA16Steps; ++step) {
      // The empty assembly statement makes the compiler keep `sums` in memory, which leaves the registers to `dots`. In
      // a tile of more than two rows it also makes each step load its weights again, instead of holding them in
      // registers.
      if (step == 0 || TileRows > 2) asm volatile("" : : "r"(sums) : "memory");
      dots.add([&](int row) { return operands[row].values + 2 * step; },
               [&](int v) { return Weights::step(panels[v] + at, step); });
    }
    HEADRACE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const Floats scale = Weights::scale(panels[v] + at);
      HEADRACE_UNROLL
      for (int row = 0; row < TileRows; ++row) {
        Floats sum = multiply_add(to_floats(dots.sums[row][v]), scale * operands[row].scale, sums[row][v]);
        if constexpr (Weights::kOffsets)
          sum = multiply_add(Weights::offset(panels[v] + at), splat(operands[row].sum), sum);
        sums[row][v] = sum;
      }
    }
  }
  epilogue(task, reinterpret_cast<const float*>(sums), kWidth * kLanes, tile.first_row, TileRows, tile.panel);
}

}  // namespace

void multiply_a16(const MatmulTask& task) {
  with_a16_format(task.format, [&]<class Weights>(Weights) {
    for_each_matmul_tile<kIntegerTileRows>(task, [&]<int TileRows>(Constant<TileRows>, const MatmulTile& tile) {
      // `for_each_matmul_tile` needs the number of panels that were multiplied in each strip, which is always 1 here.
      return multiply_tile<Weights, TileRows>(task, tile), 1;
    });
  });
}

}  // namespace headrace::HEADRACE_ISA
