// Matmul of quantized weights and int16 activations. As in matmul_integers.cpp, a block's products are summed exactly,
// and blocks are added in the order of the inputs.
#include "kernels/formats_a16.h"
#include "kernels/matmul_tiles.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kWidth = 2;

template <class Weights, int Height>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, const MatmulTile& tile) {
  const std::byte* const panels[kWidth] = {panel_of(task, 0, tile.panel), panel_of(task, 1, tile.panel)};
  const Int16Block* operands = reinterpret_cast<const Int16Block*>(tile.rows);
  const Index end = task.panel_bytes, prefetch_rate = tile.prefetch_rate;
  Floats sums[Height][kWidth] = {};
  for (Index at = 0, prefetch_offset = tile.prefetch_offset; at < end; at += Weights::kBytes, operands += Height) {
    prefetch_weights<Weights::kBytes>(panels, prefetch_offset, prefetch_rate);
    int16::PairTile<Height, kWidth> dots;
    HEADRACE_UNROLL
    for (int step = 0; step < kA16Steps; ++step) {
      // The dot products need the registers, so the sums stay in memory, and a tall tile reloads each line.
      if (step == 0 || Height > 2) asm volatile("" : : "r"(sums) : "memory");
      dots.add([&](int row) { return operands[row].values + 2 * step; },
               [&](int v) { return Weights::step(panels[v] + at, step); });
    }
    HEADRACE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const Floats scale = Weights::scale(panels[v] + at);
      HEADRACE_UNROLL
      for (int row = 0; row < Height; ++row) {
        Floats sum = multiply_add(to_floats(dots.sums[row][v]), scale * operands[row].scale, sums[row][v]);
        if constexpr (Weights::kOffsets)
          sum = multiply_add(Weights::offset(panels[v] + at), splat(operands[row].sum), sum);
        sums[row][v] = sum;
      }
    }
  }
  epilogue(task, reinterpret_cast<const float*>(sums), kWidth * kLanes, tile.first_row, Height, tile.panel);
}

}  // namespace

void multiply_a16(const MatmulTask& task) {
  with_a16_format(task.format, [&]<class Weights>(Weights) {
    for_each_matmul_tile<kIntegerTileRows>(task, [&]<int Height>(Constant<Height>, const MatmulTile& tile) {
      return multiply_tile<Weights, Height>(task, tile), 1;
    });
  });
}

}  // namespace headrace::HEADRACE_ISA
