// Helpers for vectors of 32-bit integers.
#pragma once

#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {

HEADRACE_INLINE Ints load_ints(const void* from) { return Ints(load(from)); }

// Broadcasts the four bytes at `from` to every lane.
HEADRACE_INLINE Ints splat_int32(const void* from) {
  std::int32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return Ints{} + word;
}

// Stops GCC from reassociating integer sums, for which it would keep every product of a tile in its own register.
HEADRACE_INLINE void prevent_reassociation([[maybe_unused]] Ints& sums) {
#if defined(__x86_64__)
  asm("" : "+v"(sums));
#elif defined(__aarch64__)
  asm("" : "+w"(sums));
#endif
}

HEADRACE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Rounds to the nearest integer, with ties to even. The values must be below 2^22, and a NaN gives garbage.
HEADRACE_INLINE Ints round_to_int(Floats values) {
  constexpr float kRounder = 0x1.8p23f;
  return Ints(Bits(values + kRounder) - Bits(splat(kRounder)));
}

// Swaps each lane i with lane i ^ Distance. The recursion only builds the list of lane numbers.
template <int Distance, int... Lanes, class Vector>
HEADRACE_INLINE Vector swap_lanes(Vector values) {
  if constexpr (sizeof...(Lanes) == kLanes) {
    return __builtin_shufflevector(values, values, (Lanes ^ Distance)...);
  } else {
    return swap_lanes<Distance, Lanes..., sizeof...(Lanes)>(values);
  }
}

// Combines all lanes, and returns the result in every lane.
template <int Distance = kLanes / 2, class Vector, class Combine>
HEADRACE_INLINE Vector reduce_to_all_lanes(Vector values, Combine combine) {
  values = combine(values, swap_lanes<Distance>(values));
  if constexpr (Distance > 1) values = reduce_to_all_lanes<Distance / 2>(values, combine);
  return values;
}

}  // namespace headrace::HEADRACE_ISA
