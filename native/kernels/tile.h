// From a count of rows to tiles, whose heights the compiler must know.
#pragma once

#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body(Constant<count>{})`, for a count from 1 to Most.
template <int Most, class Body>
HEADRACE_INLINE void with_constant(Index count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// Cuts rows into the fewest tiles, evenly, since a very short tile is slow. Calls `body(first, count)` for each.
template <int Most, class Body>
HEADRACE_INLINE void for_each_tile(Index rows, Body body) {
  for (Index first = 0, left = ceil_div(rows, Most); left > 0; --left) {
    const Index count = ceil_div(rows - first, left);
    body(first, count);
    first += count;
  }
}

}  // namespace headrace::HEADRACE_ISA
