// The block of sums that matmul and attention both keep in registers.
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

// Each sum is one lane of one register, and takes its terms in the order given. So the shape of a tile, and a row's
// place in it, cannot change a result.
template <int Height, int Width>
struct Tile {
  Floats sums[Height][Width];

  HEADRACE_INLINE void clear() {
    HEADRACE_UNROLL
    for (int row = 0; row < Height; ++row) {
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) sums[row][v] = Floats{};
    }
  }

  HEADRACE_INLINE void load_from(const float* from, Index stride) {
    HEADRACE_UNROLL
    for (int row = 0; row < Height; ++row) {
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) sums[row][v] = load(from + row * stride + v * kLanes);
    }
  }

  HEADRACE_INLINE void store_to(float* to, Index stride) const {
    HEADRACE_UNROLL
    for (int row = 0; row < Height; ++row) {
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) store(to + row * stride + v * kLanes, sums[row][v]);
    }
  }

  // sums[row][v] += scalars[row * stride] * vector(v). The shorter side is held in registers while the other streams.
  template <class LoadVector>
  HEADRACE_INLINE void add(const float* scalars, Index stride, LoadVector vector) {
    if constexpr (Width <= Height) {
      Floats held[Width];
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) held[v] = vector(v);
      HEADRACE_UNROLL
      for (int row = 0; row < Height; ++row) {
        const Floats scalar = splat(scalars[row * stride]);
        HEADRACE_UNROLL
        for (int v = 0; v < Width; ++v) sums[row][v] = multiply_add(scalar, held[v], sums[row][v]);
      }
    } else {
      Floats held[Height];
      HEADRACE_UNROLL
      for (int row = 0; row < Height; ++row) held[row] = splat(scalars[row * stride]);
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Floats values = vector(v);
        HEADRACE_UNROLL
        for (int row = 0; row < Height; ++row) sums[row][v] = multiply_add(held[row], values, sums[row][v]);
      }
    }
  }
};

}  // namespace headrace::HEADRACE_ISA
