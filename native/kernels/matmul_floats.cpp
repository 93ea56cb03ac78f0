// Matmul with floating-point weights, in the terms of matmul.h (block, tile, panel and strip). Each sum is one lane of
// one register, and adds its terms in the order of the inputs. The shape of a tile, and a row's position in it,
// therefore cannot change a result.
#include "kernels/matmul_tiles.h"

namespace headrace::HEADRACE_ISA {
namespace {

// Adds operand * weights to `sums`. AVX2 uses inline assembly, because GCC would otherwise copy the sums from register
// to register, and spill some of them to memory.
template <class Weights>
HEADRACE_INLINE void add_product(Floats operand, Floats weights, Floats& sums) {
#ifdef HEADRACE_FEW_REGISTERS
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(operand), "x"(weights) : "memory");
#else
  sums = Weights::multiply(operand, weights, sums);
#endif
}

// Multiplies a tile by `Width` panels, and applies the epilogue. A width of 1 takes a panel of the first strip, and a
// width of 2 takes one of each strip. A width of 4 also takes the two panels that lie `distance` panels further on.
template <class Weights, int TileRows, int Width>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, const MatmulTile& tile, Index distance = 0) {
  constexpr bool kScaled = __is_same(Weights, Fp8);
  constexpr int kUnroll = kScaled ? 8 : 4;
  constexpr Index kBytes = kUnroll * Weights::kStepBytes;
  constexpr Index kStride = ceil_div(Width, 2) * 2 * kLanes;
  const std::byte* panels[Width];
  Floats sums[TileRows][Width];
  HEADRACE_UNROLL
  for (int v = 0; v < Width; ++v) {
    panels[v] = panel_of(task, v % 2, tile.panel + v / 2 * distance);
    HEADRACE_UNROLL
    for (int row = 0; row < TileRows; ++row) sums[row][v] = Floats{};
  }

  // FP8 has a scale for each block. `sums` then holds only the current block's products, and `scaled` holds the total
  // of the finished blocks.
  Floats scaled[kScaled ? TileRows : 1][Width] = {};
  const Index depth = kLayouts[static_cast<int>(task.format)].depth;

  const float* operands = reinterpret_cast<const float*>(tile.rows);
  const Index end = task.panel_bytes, prefetch_rate = tile.prefetch_rate;
  for (Index at = 0, step = 0, prefetch_offset = tile.prefetch_offset; at < end; at += kBytes) {
    if constexpr (Width < 4) prefetch_weights<kBytes>(panels, prefetch_offset, prefetch_rate);
    alignas(Floats) std::byte halves[kScaled ? Width : 1][2 * kBytes];
    if constexpr (kScaled) {
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) Weights::widen(panels[v] + at, kUnroll, halves[v]);
      asm("" : "+m"(halves));  // converting from memory saves a shuffle, and registers
    }
    HEADRACE_UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      Floats weights[Width];
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) weights[v] = Weights::step(kScaled ? halves[v] : panels[v] + at, i);
      HEADRACE_UNROLL
      for (int row = 0; row < TileRows; ++row) {
        const Floats operand = splat(operands[row * kFloatSteps + i]);
        HEADRACE_UNROLL
        for (int v = 0; v < Width; ++v) add_product<Weights>(operand, weights[v], sums[row][v]);
      }
    }
    step += kUnroll;
    operands += kUnroll + (step % kFloatSteps == 0 ? (TileRows - 1) * kFloatSteps : 0);
    if constexpr (kScaled) {
      if (step & (depth - 1)) continue;
      asm volatile("" : : "r"(scaled) : "memory");  // keeps `scaled` in memory, to free registers
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Floats scale = Weights::scale(panels[v] + at + kBytes);
        HEADRACE_UNROLL
        for (int row = 0; row < TileRows; ++row) {
          scaled[row][v] = multiply_add(sums[row][v], scale, scaled[row][v]);
          sums[row][v] = Floats{};
        }
      }
      at += kLineBytes;
      if constexpr (Width < 4) prefetch_weights<kLineBytes>(panels, prefetch_offset, prefetch_rate);
    }
  }

  float stored[TileRows * kStride];
  HEADRACE_UNROLL
  for (int row = 0; row < TileRows; ++row) {
    HEADRACE_UNROLL
    for (int v = 0; v < kStride / kLanes; ++v) {
      store(stored + row * kStride + v * kLanes, kScaled ? scaled[row][v % Width] : sums[row][v % Width]);
    }
  }
  for (int v = 0; v < Width; v += 2) {
    epilogue(task, stored + v * kLanes, kStride, tile.first_row, TileRows, tile.panel + v / 2 * distance);
  }
}

// Chooses a width for each tile. The loop's body returns the number of panels that it covered in each strip.
template <class Weights>
void multiply(const MatmulTask& task) {
  for_each_matmul_tile<kFloatTileRows>(task, [&]<int TileRows>(Constant<TileRows>, const MatmulTile& tile) -> Index {
    // With only one or two rows and vectors narrower than AVX-512's, two panels give too few independent sums to keep
    // up with memory, so four panels are multiplied at once. That variant issues no prefetches, because the hardware
    // prefetcher does better on four long sequential streams.
    if constexpr (TileRows <= 2 && kLanes < kMaxLanes) {
      if (const Index half = (task.end_panel - tile.panel) / 2) {
        for (MatmulTile next = tile; next.panel < tile.panel + half; ++next.panel)
          multiply_tile<Weights, TileRows, 4>(task, next, half);
        return 2 * half;
      }
    }
    // The second strip may have no panel here, and is then skipped. This matters for lora_A, all of whose outputs often
    // fit in a single panel.
    if constexpr (kLanes == kMaxLanes && !__is_same(Weights, Float32)) {
      if (!has_panel(task.strips[1], tile.panel)) return multiply_tile<Weights, TileRows, 1>(task, tile), 1;
    }
    return multiply_tile<Weights, TileRows, 2>(task, tile), 1;
  });
}

}  // namespace

void multiply_floats(const MatmulTask& task) {
  with_float_format(task.format, [&]<class Weights>(Weights) {
#ifdef HEADRACE_BFLOAT16_DOTS
    if constexpr (__is_same(Weights, Bfloat16)) {
      multiply<Bfloat16Pairs>(task);
    } else
#endif
      multiply<Weights>(task);
  });
}

}  // namespace headrace::HEADRACE_ISA
