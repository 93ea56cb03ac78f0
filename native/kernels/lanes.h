// Vectors of integers.
#pragma once

#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {

HEADRACE_INLINE Ints load_ints(const void* from) { return Ints(load(from)); }

// The four bytes at `from`, in every lane.
HEADRACE_INLINE Ints splat_word(const void* from) {
  std::int32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return Ints{} + word;
}

// Integer sums may be regrouped, and GCC would hold every product of a tile in a register of its own to do it.
HEADRACE_INLINE void keep_order([[maybe_unused]] Ints& sums) {
#if defined(__x86_64__)
  asm("" : "+v"(sums));
#elif defined(__aarch64__)
  asm("" : "+w"(sums));
#endif
}

HEADRACE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Ties go to even. The values are below 2^22; a NaN gives junk.
HEADRACE_INLINE Ints nearest(Floats values) {
  constexpr float kRounder = 0x1.8p23f;
  return Ints(Bits(values + kRounder) - Bits(splat(kRounder)));
}

template <int Distance, int... Lanes, class Vector>
HEADRACE_INLINE Vector exchange(Vector values) {
  if constexpr (sizeof...(Lanes) == kLanes) {
    return __builtin_shufflevector(values, values, (Lanes ^ Distance)...);
  } else {
    return exchange<Distance, Lanes..., sizeof...(Lanes)>(values);
  }
}

// Every lane gets the combination of all.
template <int Distance = kLanes / 2, class Vector, class Combine>
HEADRACE_INLINE Vector across_lanes(Vector values, Combine combine) {
  values = combine(values, exchange<Distance>(values));
  if constexpr (Distance > 1) values = across_lanes<Distance / 2>(values, combine);
  return values;
}

}  // namespace headrace::HEADRACE_ISA
