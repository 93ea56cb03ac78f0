// The primitives for any little-endian processor. They use the compiler's own vectors, and need neither a fused
// multiply-add nor float16 instructions. kernels/vector.h describes each one.
#pragma once

#include "kernels/kernels.h"

namespace headrace::portable {

constexpr Index kLanes = 4;
constexpr int kRegisters = 16;
constexpr int kFloatTileRows = 4;
constexpr int kIntegerTileRows = 2;

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

constexpr int kExtraMantissaBits = 13;
constexpr int kExtraBias = (127 - 15) << 23;
constexpr int kInfinityBits = 0x7F800000;

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

inline bool any_at_least(Floats a, Floats b) {
  const Ints found = a >= b;
  return (found[0] | found[1] | found[2] | found[3]) != 0;
}

inline Floats load_fp16(const Half* from) {
  const Ints halves = {from[0], from[1], from[2], from[3]};
  const Ints magnitude = halves & 0x7FFF;
  Ints bits = (magnitude << kExtraMantissaBits) + kExtraBias;
  bits = magnitude < 0x0400 ? Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f) : bits;
  bits = magnitude >= 0x7C00 ? bits | kInfinityBits : bits;
  return Floats(bits | ((halves > 0x7FFF) & Ints(splat(-0.0f))));
}

// Rounds to nearest even. The values must be NaN or within float16's range.
inline void store_fp16(Half* to, Floats values) {
  const Ints magnitude = Ints(values) & 0x7FFFFFFF;
  const Ints odd = (magnitude >> kExtraMantissaBits) & 1;
  Ints halves = (magnitude - kExtraBias + 0x0FFF + odd) >> kExtraMantissaBits;
  // The last bit of 0.5 is worth 2^-24, like that of a subnormal float16, so the addition does the rounding.
  halves = Floats(magnitude) < 0x1p-14f ? Ints(Floats(magnitude) + 0.5f) - Ints(splat(0.5f)) : halves;
  halves = magnitude > kInfinityBits ? Ints{} + 0x7E00 : halves;
  halves |= (Ints(values) >> 16) & 0x8000;
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<Half>(halves[lane]);
}

inline void store_low_bytes(void* to, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<std::uint8_t*>(to)[lane] = values[lane] & 0xFF;
}

inline Ints look_up(const std::uint8_t (&table)[16], Ints nibbles) {
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  Bytes bytes = Bytes(nibbles);
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return Ints(bytes);
}

template <int WeightBits>
struct ByteDot {
  static constexpr std::int16_t kZeroPoint = WeightBits == 8 ? 128 : 0;

  static Ints init_sums(Ints start) { return start; }
  static Ints finish_sums(Ints sums, Ints) { return sums; }

  static Ints add(Ints sums, Ints weights, Ints values) {
    using Shorts = std::int16_t __attribute__((vector_size(16)));
    const Shorts a = Shorts(weights), b = Shorts(values);
    const Ints pairs =
        Ints(((a & 0xFF) - kZeroPoint) * (((b & 0xFF) ^ 0x80) - 0x80) + ((a >> 8 & 0xFF) - kZeroPoint) * (b >> 8));
    return sums + (pairs >> 16) + (((pairs & 0xFFFF) ^ 0x8000) - 0x8000);
  }
};

}  // namespace headrace::portable
