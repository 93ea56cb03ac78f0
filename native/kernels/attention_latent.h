// What latent heads need besides: scores from both parts of a key, and values, which their pages hold only as keys.
#pragma once

#include "kernels/attention_block.h"

namespace headrace::HEADRACE_ISA {

// Values are cut into strips of this many columns, since a whole row of them is too long a stride for the caches.
constexpr Index kStripColumns = 64;

inline Part strip_at(Index column, Index latent) {
  return {column, min(kStripColumns, ceil_div(latent - column, 4) * 4), &PageUnits::values};
}

// Copies the latent numbers of a page into the layout of values. The last strip may take two of the others along.
inline void turn_page(const std::int16_t* keys, Index latent, std::int16_t* values) {
  typedef std::int16_t Eight __attribute__((vector_size(16), aligned(2), may_alias));
  for (Index column = 0; column < latent; column += kStripColumns) {
    const Index width = strip_at(column, latent).size;
    for (Index i = 0; i < width; i += 4) {
      const Eight* from = reinterpret_cast<const Eight*>(keys + (column + i) * kPageTokens);
      std::int16_t* to = values + column * kPageTokens + 2 * i;
      HEADRACE_UNROLL
      for (Index four = 0; four < kPageTokens / 4; ++four, to += 4 * width) {
        const Eight a = from[four], b = from[kPageTokens / 4 + four];
        *reinterpret_cast<Eight*>(to) = __builtin_shufflevector(a, b, 0, 2, 1, 3, 8, 10, 9, 11);
        *reinterpret_cast<Eight*>(to + 2 * width) = __builtin_shufflevector(a, b, 4, 6, 5, 7, 12, 14, 13, 15);
      }
    }
  }
}

// Makes `values` the block's values, as pages in the task's scratch.
inline void turn_block(const AttentionTask& task, const KeyBlock& block, Range pages, KeyBlock& values) {
  values.fetches = false;
  for (Index page = 0; page < kBlockPages; ++page) {
    std::int16_t* numbers = task.turned + clamp(page, pages) * (task.latent + kTurnedPadding) * kPageTokens;
    if (clamp(page, pages) == page) turn_page(numbers_in<std::int16_t>(block.pages[page]), task.latent, numbers);
    values.pages[page] = values.ahead[page] = reinterpret_cast<const std::byte*>(numbers);
  }
}

// Leaves in `scores` their sum with `others`, each brought from its unit to one.
inline void add_scores(Range keys, float* scores, float unit, const float* others, float others_unit) {
  for (Index i = keys.first; i < keys.end; i += kLanes) {
    store(scores + i, multiply_add(load(scores + i), splat(unit), load(others + i) * others_unit));
  }
}

}  // namespace headrace::HEADRACE_ISA
