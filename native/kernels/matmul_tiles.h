// The matmul's loop over tiles, and the prefetching of weights during that loop. matmul.h defines tile, panel and
// strip.
#pragma once

#include "kernels/entry_points.h"
#include "kernels/formats.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {

// One tile of rows, to be multiplied by panel number `panel` of both strips.
struct MatmulTile {
  const std::byte* rows;
  Index first_row, panel;
  Index prefetch_offset;  // the distance from a panel's start to the first weights to prefetch
  Index prefetch_rate;    // the bytes to prefetch for each cache line that the tile reads
};

void multiply_floats(const MatmulTask& task);
void multiply_integers(const MatmulTask& task);
void multiply_a16(const MatmulTask& task);
void multiply_superblocks(const MatmulTask& task);

// These two implement `matmul_config` and `unpack_row` for the superblock formats.
Operand superblock_operand(Format format);
void unpack_superblock_row(Format format, Superblocks superblocks, const std::byte* panel, Index lane, Index count,
                           float* output);

// Applies bias, LoRA terms, activation and residual to a tile's sums, and writes the output. In `sums`, the two strips'
// panels lie side by side, in rows `stride` apart.
void epilogue(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel);

inline bool has_panel(const Strip& strip, Index panel) { return strip.column + panel * kLanes < strip.end_column; }

// Returns the address of a strip's panel. The second strip may be one panel shorter than the first. The first strip's
// panel then stands in for the missing one, and the epilogue discards its results.
inline const std::byte* panel_of(const MatmulTask& task, int strip, Index panel) {
  return task.strips[has_panel(task.strips[strip], panel) ? strip : 0].panels + panel * task.panel_bytes;
}

// Prefetches weights that will be needed later, and advances `prefetch_offset` past them. A kernel calls this whenever
// it reads `Bytes` of each panel, so that the prefetches are spread evenly over its work.
template <Index Bytes, int Width>
HEADRACE_INLINE void prefetch_weights(const std::byte* const (&panels)[Width], Index& prefetch_offset,
                                      Index prefetch_rate) {
  const Index end = prefetch_offset + ceil_div(prefetch_rate * Bytes, kCacheLine);
#pragma GCC unroll 1
  for (; prefetch_offset < end; prefetch_offset += kCacheLine) {
    HEADRACE_UNROLL
    for (int v = 0; v < Width; ++v) prefetch(reinterpret_cast<std::uintptr_t>(panels[v]) + prefetch_offset);
  }
  prefetch_offset = end;
}

// Prefetches the places that a tile will write. Output rows are too far apart for the hardware prefetcher.
HEADRACE_INLINE void prefetch_outputs(const MatmulTask& task, Index first_row, Index rows, Index panel) {
  for (int strip = 0; strip < (task.activation == GatedActivation::kNone ? 2 : 1); ++strip) {
    const float* to = task.output.data + first_row * task.output.stride + task.strips[strip].column + panel * kLanes;
    for (Index row = 0; row < rows; ++row) __builtin_prefetch(to + row * task.output.stride, 1);
  }
}

// Prefetches a tile's LoRA terms. Like output rows, they are too far apart for the hardware prefetcher, and they were
// often computed on another core.
HEADRACE_INLINE void prefetch_lora_terms(const MatmulTask& task, Index first_row, Index rows, Index panel) {
  for (Index row = first_row; row < first_row + rows; ++row) {
    if (!task.lora_terms[row]) continue;
    for (const Strip& strip : task.strips) __builtin_prefetch(task.lora_terms[row] + strip.column + panel * kLanes);
  }
}

// Calls `body(Constant<tile_rows>, tile)` for each tile. `body` returns the number of panels that it multiplied.
//
// With one tile of rows, each weight is used once, so the loop is memory-bound and prefetches only a little ahead.
// Several tiles reuse panels that stay in cache, and share the prefetching of the next task's panels evenly.
template <int MaxRows, class Body>
HEADRACE_INLINE void for_each_matmul_tile(const MatmulTask& task, Body body) {
  constexpr Index kStreamAhead = 64 * kLineBytes;
  const Tiles input = task.input;
  const Index tiles = task.end_tile - task.first_tile;
  const Index share = ceil_div(task.panel_bytes, tiles), prefetch_rate = ceil_div(kCacheLine, tiles);
  Index prefetched = task.end_panel * task.panel_bytes;
  for (Index tile_index = task.first_tile; tile_index < task.end_tile; ++tile_index) {
    const Index row = input.rows * tile_index / input.tiles,
                tile_rows = input.rows * (tile_index + 1) / input.tiles - row;
    with_constant<MaxRows>(tile_rows, [&](auto constant) {
      for (Index panel = task.first_panel; panel < task.end_panel; prefetched += share) {
        const Index prefetch_offset = tiles == 1 ? kStreamAhead : prefetched - panel * task.panel_bytes;
        if (tiles > 1) prefetch_outputs(task, row, tile_rows, panel);
        if (task.lora_terms) prefetch_lora_terms(task, row, tile_rows, panel);
        panel +=
            body(constant, MatmulTile{input.data + row * input.row_bytes, row, panel, prefetch_offset, prefetch_rate});
      }
    });
  }
}

}  // namespace headrace::HEADRACE_ISA
