// As in matmul_integers.cpp, a block's products are summed exactly, and blocks are added in the order of the inputs.
#include "kernels/fine_formats.h"
#include "kernels/sweep.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kWidth = 2;

template <class Weights, int Height>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, const Meeting& meeting) {
  const std::byte* const panels[kWidth] = {panel_of(task, 0, meeting.panel), panel_of(task, 1, meeting.panel)};
  const ShortBlock* operands = reinterpret_cast<const ShortBlock*>(meeting.rows);
  const Index end = task.panel_bytes, pace = meeting.pace;
  Floats sums[Height][kWidth] = {};
  for (Index at = 0, ahead = meeting.ahead; at < end; at += Weights::kBytes, operands += Height) {
    look_ahead<Weights::kBytes>(panels, ahead, pace);
    shorts::PairTile<Height, kWidth> tile;
    HEADRACE_UNROLL
    for (int step = 0; step < kFineSteps; ++step) {
      // The tile needs the registers, so the sums stay in memory, and a tall one reads each line again.
      if (step == 0 || Height > 2) asm volatile("" : : "r"(sums) : "memory");
      tile.add([&](int row) { return operands[row].values + 2 * step; },
               [&](int v) { return Weights::step(panels[v] + at, step); });
    }
    HEADRACE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const Floats scale = Weights::scale(panels[v] + at);
      HEADRACE_UNROLL
      for (int row = 0; row < Height; ++row) {
        Floats sum = multiply_add(to_floats(tile.sums[row][v]), scale * operands[row].scale, sums[row][v]);
        if constexpr (Weights::kOffsets)
          sum = multiply_add(Weights::offset(panels[v] + at), splat(operands[row].sum), sum);
        sums[row][v] = sum;
      }
    }
  }
  finish(task, reinterpret_cast<const float*>(sums), kWidth * kLanes, meeting.first_row, Height, meeting.panel);
}

}  // namespace

void multiply_fine(const MatmulTask& task) {
  with_fine_format(task.format, [&]<class Weights>(Weights) {
    sweep<kIntegerTileRows>(task, [&]<int Height>(Constant<Height>, const Meeting& meeting) {
      return multiply_tile<Weights, Height>(task, meeting), 1;
    });
  });
}

}  // namespace headrace::HEADRACE_ISA
