// The primitives for x86 with AVX2, FMA and F16C. kernels/vector.h describes each one.
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

#define HEADRACE_FEW_REGISTERS
// With 8-bit weights, the sum of two products would overflow the 16 bits that `ByteDot` has for it. Such weights are
// multiplied by int16 activations instead, which is faster than any workaround.
#define HEADRACE_NO_8_BIT_DOTS

namespace headrace::avx2 {

constexpr Index kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kFloatTileRows = 6;
constexpr int kIntegerTileRows = 6;

using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any_at_least(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)) != 0; }

inline Floats load_fp16(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_fp16(Half* to, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline void store_low_bytes(void* to, Ints values) {
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(values), _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
}

inline Ints look_up(const std::uint8_t (&table)[16], Ints nibbles) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(nibbles)));
}

template <int WeightBits>
struct ByteDot {
  static_assert(WeightBits < 8);
  static constexpr int kZeroPoint = 0;
  static constexpr bool kNarrow = WeightBits == 4;  // a whole block's products fit 16 bits

  static Ints widen(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }
  static Ints init_sums(Ints start) { return kNarrow ? Ints{} : start; }
  static Ints finish_sums(Ints sums, Ints start) { return kNarrow ? widen(__m256i(sums)) + start : sums; }

  static Ints add(Ints sums, Ints weights, Ints values) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(values));
    return kNarrow ? Ints(_mm256_add_epi16(__m256i(sums), pairs)) : sums + widen(pairs);
  }
};

}  // namespace headrace::avx2
