// Rows of activations times packed weights, with bias, gate and residual applied on the way out.
#include "kernels/entries.h"
#include "kernels/formats.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr Index kPanelWidth = 2 * kLanes;

// The weights to ask for while a tile is computed: one request for each cache line that it reads, `step` bytes apart.
struct Lookahead {
  std::uintptr_t address;
  Index step;
};

Floats silu(Floats x) { return x / (1.0f + exp2(min(splat(126), x * -kLog2E))); }

// Writes out `rows` rows of one panel's sums, which lie `stride` apart.
void finish(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel) {
  const bool gated = task.activation != Activation::kNone;
  const Index column = panel * (gated ? kLanes : kPanelWidth);
  const Floats left_bias = task.bias ? load(task.bias + column) : Floats{};
  const Floats right_bias = task.bias ? load(task.bias + column + (gated ? task.outputs : kLanes)) : Floats{};
  const Rows output = task.output, residual = task.residual;
  for (Index row = first_row; row < first_row + rows; ++row, sums += stride) {
    Floats left = load(sums) + left_bias, right = load(sums + kLanes) + right_bias;
    float* to = output.data + row * output.stride + column;
    if (gated) {
      store(to, silu(left) * right);
      continue;
    }
    if (residual.data) {
      const float* from = residual.data + row * residual.stride + column;
      left += load(from);
      right += load(from + kLanes);
    }
    store(to, left);
    store(to + kLanes, right);
  }
}

template <class Weights, int Height, int PanelCount>
__attribute__((noinline)) void multiply_tile(const MatmulTask& task, Index row, Index panel, Lookahead ahead) {
  constexpr Index kUnroll = Height + 2 > kTileRows ? 8 : 4;
  constexpr Index kRequests = kUnroll * Weights::kLineBytes / kCacheLine;
  const Index depth = task.weights.depth, stride = task.input.stride;
  const Index panel_bytes = depth * Weights::kLineBytes;
  const std::byte* line = task.weights.data + panel * panel_bytes;
  const float* input = task.input.data + row * stride;

  Tile<Height, 2 * PanelCount> tile;
  tile.clear();
  const auto add_line = [&]() __attribute__((always_inline)) {
    tile.add(input++, stride, [&](int v) { return Weights::widen(line + v / 2 * panel_bytes, v % 2); });
    line += Weights::kLineBytes;
  };
  Index left = depth;
  for (; left % kUnroll != 0; --left) add_line();
  for (; left > 0; left -= kUnroll) {
    HEADRACE_UNROLL
    for (int request = 0; request < kRequests; ++request, ahead.address += ahead.step) {
      HEADRACE_UNROLL
      for (int p = 0; p < PanelCount; ++p) prefetch(ahead.address + p * panel_bytes);
    }
    HEADRACE_UNROLL
    for (int i = 0; i < kUnroll; ++i) add_line();
  }

  constexpr Index kWidth = PanelCount * kPanelWidth;
  float sums[Height * kWidth];
  tile.store_to(sums, kWidth);
  for (int p = 0; p < PanelCount; ++p) finish(task, sums + p * kPanelWidth, kWidth, row, Height, panel + p);
}

// One tile holds every row, so each weight is used once and memory sets the pace. Very few rows take several panels at a
// time, to have enough sums and streams of memory in flight.
template <class Weights, int Height>
void stream(const MatmulTask& task) {
  const auto ahead_of = [&](Index panel, Index bytes) {
    const auto start = task.weights.data + panel * task.weights.depth * Weights::kLineBytes;
    return Lookahead{reinterpret_cast<std::uintptr_t>(start) + bytes, kCacheLine};
  };
  Index panel = task.first_panel;
  const Index end = panel + task.panel_count;
  if constexpr (Height == 1) {
    for (; panel + 4 <= end; panel += 4) multiply_tile<Weights, Height, 4>(task, 0, panel, ahead_of(panel, 256));
  }
  if constexpr (2 * Height <= kTileRows) {
    for (; panel + 2 <= end; panel += 2) multiply_tile<Weights, Height, 2>(task, 0, panel, ahead_of(panel, 1024));
  }
  for (; panel < end; ++panel) multiply_tile<Weights, Height, 1>(task, 0, panel, ahead_of(panel, 4096));
}

// Tiles take turns over panels that stay in cache. Between them they fetch the next task's panels, at an even pace.
template <class Weights>
void sweep(const MatmulTask& task) {
  const Index panel_bytes = task.weights.depth * Weights::kLineBytes;
  const Index end = task.first_panel + task.panel_count;
  const Index tiles = ceil_div(task.rows, kTileRows);
  const Index share = ceil_div(panel_bytes, tiles);
  Lookahead ahead{reinterpret_cast<std::uintptr_t>(task.weights.data + end * panel_bytes), ceil_div(kCacheLine, tiles)};
  for_each_tile<kTileRows>(task.rows, [&](Index row, Index height) {
    with_constant<kTileRows>(height, [&]<int Height>(Constant<Height>) {
      for (Index panel = task.first_panel; panel < end; ++panel, ahead.address += share) {
        multiply_tile<Weights, Height, 1>(task, row, panel, ahead);
      }
    });
  });
}

}  // namespace

void matmul(const MatmulTask& task) {
  with_format(task.weights.format, [&]<class Weights>(Weights) {
    if (task.rows > kTileRows) return sweep<Weights>(task);
    with_constant<kTileRows>(task.rows, [&]<int Height>(Constant<Height>) { stream<Weights, Height>(task); });
  });
}

}  // namespace headrace::HEADRACE_ISA
