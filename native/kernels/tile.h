// Divides rows into tiles, which are small sets of rows that a kernel computes together, and turns a tile's number of
// rows into a compile-time constant.
#pragma once

#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body(Constant<count>{})`, for a count from 1 to Max.
template <int Max, class Body>
HEADRACE_INLINE void with_constant(Index count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(Constant<Max>{});
}

// Divides rows evenly into the fewest tiles, because a very short tile is slow. Calls `body(first, count)` for each.
template <int Max, class Body>
HEADRACE_INLINE void for_each_tile(Index rows, Body body) {
  for (Index first = 0, left = ceil_div(rows, Max); left > 0; --left) {
    const Index count = ceil_div(rows - first, left);
    body(first, count);
    first += count;
  }
}

}  // namespace headrace::HEADRACE_ISA
