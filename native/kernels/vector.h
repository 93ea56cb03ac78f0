// Vector arithmetic, built on the few primitives that differ between instruction sets.
//
// The kernels are compiled once for each instruction set, with its header from isa/. Each such header defines:
//   Floats, Ints      Vectors of `kLanes` 32-bit elements.
//   kRegisters        The number of vector registers.
//   kFloatTileRows    The most activation rows that a matmul with floating-point weights multiplies at once. It is
//                     limited by the registers that hold the rows' sums.
//   kIntegerTileRows  The same limit for integer weights.
//   splat             Copies a float to every lane.
//   multiply_add      Returns a * b + c.
//   any_at_least      Returns whether a >= b in any lane.
//   load_fp16         Loads `kLanes` float16 values as floats. `store_fp16` is the reverse.
//   store_low_bytes   Stores the lowest byte of each lane.
//   look_up           Replaces each byte, which must be below 16, with that entry of a table.
//   ByteDot           Accumulates integer dot products. In each lane, `add` multiplies four unsigned quantized weights,
//                     minus `kZeroPoint`, by four int8 activations, and adds the products to `sums`. The sums may have
//                     a private format (AVX2 keeps 4-bit products in 16 bits), so begin with `init_sums(start)`.
//                     `finish_sums(sums, start)` then returns `start` plus all the products, as int32.
#pragma once

#include HEADRACE_ISA_HEADER

// Accumulators stay in registers only if every loop over them is unrolled and every call is inlined.
#define HEADRACE_INLINE inline __attribute__((always_inline))
#define HEADRACE_UNROLL _Pragma("GCC unroll 16")

namespace headrace::HEADRACE_ISA {

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Floats))));

struct __attribute__((packed, may_alias)) Unaligned {
  Floats values;
};

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;
constexpr Index kCacheLine = 64;

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// These lane-wise `min` and `max` return `b` in lanes where either operand is NaN.
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

inline Floats load(const void* from) { return static_cast<const Unaligned*>(from)->values; }
inline void store(float* to, Floats values) { reinterpret_cast<Unaligned*>(to)->values = values; }

// Stores only the first `count` lanes.
inline void store_first(Index count, float* to, Floats values) {
  if (count >= kLanes) return store(to, values);
  for (Index lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

// Loads `count` lanes and zeroes the rest. The rest are not read, because another thread may be writing them.
inline Floats load_first(Index count, const float* from) {
  if (count >= kLanes) return load(from);
  Floats values{};
  for (Index lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return values;
}

// Keeps the first `count` lanes, and sets the others to `otherwise`.
inline Floats keep_first(Index count, Floats values, float otherwise) {
  static constexpr float kLaneNumbers[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kLaneNumbers) < splat(static_cast<float>(count)) ? values : splat(otherwise);
}

// Prefetches a cache line for reading. The address need not be valid.
HEADRACE_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Combines the lanes as a tree, by halves.
template <class Vector, class Combine>
HEADRACE_INLINE float reduce(Vector values, Combine combine) {
  if constexpr (sizeof values == 4 * sizeof(float)) {
    return combine(combine(values[0], values[2]), combine(values[1], values[3]));
  } else {
    typedef float Part __attribute__((vector_size(sizeof(Vector) / 2)));
    Part parts[2];
    __builtin_memcpy(parts, &values, sizeof values);
    return reduce(combine(parts[0], parts[1]), combine);
  }
}

inline float sum_of(Floats values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}

inline float max_of(Floats values) {
  return reduce(values, [](auto a, auto b) { return a > b ? a : b; });
}

// Replaces each x, which must be at most 127, with 2^x. The error is about two units in the last place, and the result
// is exactly 1 at 0 and exactly 0 from -127 down.
//
// The integer part of x becomes the result's exponent, and a polynomial approximates 2 to the power of the rest. Each
// step is applied to all the vectors in turn, so that their latencies overlap.
template <int Count>
HEADRACE_INLINE void exp2_each(Floats (&x)[Count]) {
  // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kTerms[] = {0.00132647272f, 0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
  Floats whole[Count], power[Count];
  HEADRACE_UNROLL
  for (int v = 0; v < Count; ++v) {
    x[v] = max(splat(-127), x[v]);
    whole[v] = x[v] + kRounder;
    power[v] = splat(kTerms[0]);
  }
  HEADRACE_UNROLL
  for (int v = 0; v < Count; ++v) x[v] -= whole[v] - kRounder;
  HEADRACE_UNROLL
  for (int term = 1; term < 6; ++term) {
    HEADRACE_UNROLL
    for (int v = 0; v < Count; ++v) power[v] = multiply_add(power[v], x[v], splat(kTerms[term]));
  }
  HEADRACE_UNROLL
  for (int v = 0; v < Count; ++v) x[v] = power[v] * Floats(Bits(whole[v]) << 23);
}

inline Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2_each(one);
  return one[0];
}

}  // namespace headrace::HEADRACE_ISA
