// A block's products are summed exactly, in integers. Blocks are then scaled and added in the order of the inputs, so
// the shape of a tile, and a row's place in it, cannot change a result.
#include "kernels/sweep.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kWidth = 2;

// The inputs of a block that have the scale at `Part`.
template <class Weights, int Height, int Part>
HEADRACE_INLINE void add_part(const std::byte* const (&panels)[kWidth], Index at, const ByteBlock* operands,
                              Floats (&sums)[Height][kWidth]) {
  using Dot = ByteDot<Weights::kBits>;
  constexpr int kSteps = kIntegerSteps / Weights::kScales;
  // What the codes' zero point takes away from a row's products.
  const auto start = [&](int row) __attribute__((always_inline)) {
    const Ints first = splat_word(&operands[row].minus_first), both = splat_word(&operands[row].minus_both);
    return (Weights::kScales == 1 ? both : Part == 0 ? first : both - first) * (Weights::kZero - Dot::kZero);
  };

  Ints dots[Height][kWidth];
  HEADRACE_UNROLL
  for (int row = 0; row < Height; ++row) dots[row][0] = dots[row][1] = Dot::begin(start(row));
  HEADRACE_UNROLL
  for (int step = Part * kSteps; step < (Part + 1) * kSteps; ++step) {
    const Ints codes[kWidth] = {Weights::codes(panels[0] + at, step), Weights::codes(panels[1] + at, step)};
    HEADRACE_UNROLL
    for (int row = 0; row < Height; ++row) {
      const Ints values = splat_word(operands[row].values + 4 * step);
      HEADRACE_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        dots[row][v] = Dot::add(dots[row][v], codes[v], values);
        keep_order(dots[row][v]);
      }
    }
  }

  HEADRACE_UNROLL
  for (int v = 0; v < kWidth; ++v) {
    const Floats scale = Weights::scale(panels[v] + at, Part);
    HEADRACE_UNROLL
    for (int row = 0; row < Height; ++row) {
      const Floats products = to_floats(Dot::end(dots[row][v], start(row)));
      Floats sum = multiply_add(products, scale * operands[row].scale, sums[row][v]);
      if constexpr (Weights::kOffsets)
        sum = multiply_add(Weights::offset(panels[v] + at), splat(operands[row].sum), sum);
      sums[row][v] = sum;
    }
  }
}

template <class Weights, int Height>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, const Meeting& meeting) {
  const std::byte* const panels[kWidth] = {panel_of(task, 0, meeting.panel), panel_of(task, 1, meeting.panel)};
  const ByteBlock* operands = reinterpret_cast<const ByteBlock*>(meeting.rows);
  const Index end = task.panel_bytes, pace = meeting.pace;
  Floats sums[Height][kWidth];
  HEADRACE_UNROLL
  for (int row = 0; row < Height; ++row) sums[row][0] = sums[row][1] = Floats{};
  for (Index at = 0, ahead = meeting.ahead; at < end; at += Weights::kBytes, operands += Height) {
    // The integers need the registers, so these sums stay in memory.
    asm volatile("" : : "r"(sums) : "memory");
    look_ahead<Weights::kBytes>(panels, ahead, pace);
    add_part<Weights, Height, 0>(panels, at, operands, sums);
    if constexpr (Weights::kScales == 2) add_part<Weights, Height, 1>(panels, at, operands, sums);
  }
  finish(task, reinterpret_cast<const float*>(sums), kWidth * kLanes, meeting.first_row, Height, meeting.panel);
}

}  // namespace

void multiply_integers(const MatmulTask& task) {
  with_integer_format(task.format, [&]<class Weights>(Weights) {
    sweep<kIntegerTileRows>(task, [&]<int Height>(Constant<Height>, const Meeting& meeting) {
      return multiply_tile<Weights, Height>(task, meeting), 1;
    });
  });
}

}  // namespace headrace::HEADRACE_ISA
