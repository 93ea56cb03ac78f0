// The order in which tiles meet panels, and the weights that they ask for meanwhile.
#pragma once

#include "kernels/entries.h"
#include "kernels/formats.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {

// One tile of rows against the panels at `panel` in both strips.
struct Meeting {
  const std::byte* rows;
  Index first_row, panel;
  Index ahead;  // how far from each panel's start the weights to ask for begin
  Index pace;   // the bytes to ask for with each cache line that it reads
};

void multiply_floats(const MatmulTask& task);
void multiply_integers(const MatmulTask& task);
void multiply_fine(const MatmulTask& task);

// Writes out the sums of one panel of each strip, which lie side by side in rows `stride` apart.
void finish(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel);

inline bool has_panel(const Strip& strip, Index panel) { return strip.column + panel * kLanes < strip.end_column; }

// The first strip stands in for a panel that the second lacks.
inline const std::byte* panel_of(const MatmulTask& task, int strip, Index panel) {
  return task.strips[has_panel(task.strips[strip], panel) ? strip : 0].panels + panel * task.panel_bytes;
}

// For `Bytes` of each panel that the tile reads.
template <Index Bytes, int Width>
HEADRACE_INLINE void look_ahead(const std::byte* const (&panels)[Width], Index& ahead, Index pace) {
  const Index end = ahead + ceil_div(pace * Bytes, kCacheLine);
#pragma GCC unroll 1
  for (; ahead < end; ahead += kCacheLine) {
    HEADRACE_UNROLL
    for (int v = 0; v < Width; ++v) prefetch(reinterpret_cast<std::uintptr_t>(panels[v]) + ahead);
  }
  ahead = end;
}

// Rows lie far apart, so the processor would not foresee where a tile's results go.
HEADRACE_INLINE void fetch_outputs(const MatmulTask& task, Index first_row, Index rows, Index panel) {
  for (int strip = 0; strip < (task.activation == Activation::kNone ? 2 : 1); ++strip) {
    const float* to = task.output.data + first_row * task.output.stride + task.strips[strip].column + panel * kLanes;
    for (Index row = 0; row < rows; ++row) __builtin_prefetch(to + row * task.output.stride, 1);
  }
}

// Nor where their adapters' terms lie, which an earlier loop wrote, often on another core.
HEADRACE_INLINE void fetch_addends(const MatmulTask& task, Index first_row, Index rows, Index panel) {
  for (Index row = first_row; row < first_row + rows; ++row) {
    if (!task.addends[row]) continue;
    for (const Strip& strip : task.strips) __builtin_prefetch(task.addends[row] + strip.column + panel * kLanes);
  }
}

// Calls `meet(Constant<height>, meeting)`, which returns how many panels it took.
//
// A single tile uses each weight once, so memory sets the pace and it looks only a little ahead. Several take turns
// over panels that stay in cache, and between them fetch the next task's at an even pace.
template <int MostRows, class Meet>
HEADRACE_INLINE void sweep(const MatmulTask& task, Meet meet) {
  constexpr Index kStreamAhead = 64 * kLineBytes;
  const Tiles input = task.input;
  const Index tiles = task.end_tile - task.first_tile;
  const Index share = ceil_div(task.panel_bytes, tiles), pace = ceil_div(kCacheLine, tiles);
  Index fetched = task.end_panel * task.panel_bytes;
  for (Index tile = task.first_tile; tile < task.end_tile; ++tile) {
    const Index row = input.rows * tile / input.tiles, height = input.rows * (tile + 1) / input.tiles - row;
    with_constant<MostRows>(height, [&](auto constant) {
      for (Index panel = task.first_panel; panel < task.end_panel; fetched += share) {
        const Index ahead = tiles == 1 ? kStreamAhead : fetched - panel * task.panel_bytes;
        if (tiles > 1) fetch_outputs(task, row, height, panel);
        if (task.addends) fetch_addends(task, row, height, panel);
        panel += meet(constant, Meeting{input.data + row * input.row_bytes, row, panel, ahead, pace});
      }
    });
  }
}

}  // namespace headrace::HEADRACE_ISA
