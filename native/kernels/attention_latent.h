// Helpers for latent attention (MLA). A key has a latent part and a RoPE part with separate scales, so a score is the
// sum of two dot products. A KV page stores only keys, and the values are the keys' latent parts, transposed on use.
#pragma once

#include "kernels/attention_block.h"

namespace headrace::HEADRACE_ISA {

// Values are processed in strips of this many columns, because the stride of a whole row is too long for the caches.
constexpr Index kStripColumns = 64;

inline HeadSlice strip_at(Index column, Index latent) {
  return {column, min(kStripColumns, ceil_div(latent - column, 4) * 4), &PageScales::values};
}

// Copies a page's latent elements from key layout to value layout. The last strip may include two RoPE elements.
inline void transpose_page(const std::int16_t* keys, Index latent, std::int16_t* values) {
  typedef std::int16_t Int16x8 __attribute__((vector_size(16), aligned(2), may_alias));
  for (Index column = 0; column < latent; column += kStripColumns) {
    const Index width = strip_at(column, latent).size;
    for (Index i = 0; i < width; i += 4) {
      const Int16x8* from = reinterpret_cast<const Int16x8*>(keys + (column + i) * kPageTokens);
      std::int16_t* to = values + column * kPageTokens + 2 * i;
      HEADRACE_UNROLL
      for (Index quad = 0; quad < kPageTokens / 4; ++quad, to += 4 * width) {
        const Int16x8 a = from[quad], b = from[kPageTokens / 4 + quad];
        *reinterpret_cast<Int16x8*>(to) = __builtin_shufflevector(a, b, 0, 2, 1, 3, 8, 10, 9, 11);
        *reinterpret_cast<Int16x8*>(to + 2 * width) = __builtin_shufflevector(a, b, 4, 6, 5, 7, 12, 14, 13, 15);
      }
    }
  }
}

// Transposes the block's pages into the task's scratch, and points `values` at the results.
inline void transpose_block(const AttentionTask& task, const KeyBlock& block, Range pages, KeyBlock& values) {
  values.has_prefetches = false;
  for (Index page = 0; page < kBlockPages; ++page) {
    std::int16_t* data = task.transposed_values + clamp(page, pages) * (task.latent + kTransposePadding) * kPageTokens;
    if (clamp(page, pages) == page) transpose_page(elements_of<std::int16_t>(block.pages[page]), task.latent, data);
    values.pages[page] = values.prefetch_pages[page] = reinterpret_cast<const std::byte*>(data);
  }
}

// Computes `scores = scores * scale + others * others_scale`.
inline void add_scores(Range keys, float* scores, float scale, const float* others, float others_scale) {
  for (Index i = keys.first; i < keys.end; i += kLanes) {
    store(scores + i, multiply_add(load(scores + i), splat(scale), load(others + i) * others_scale));
  }
}

}  // namespace headrace::HEADRACE_ISA
