// The primitives for x86 with AVX-512 F, DQ, BW, VL and VNNI. kernels/vector.h describes each one.
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

namespace headrace::HEADRACE_ISA {

constexpr Index kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kFloatTileRows = 8;
constexpr int kIntegerTileRows = 8;

using Floats = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));

// The code below uses masked intrinsics with this full mask. They compile to the same instructions as the unmasked
// intrinsics, for which GCC 12 warns about its own header.
constexpr __mmask16 kAllLanes = 0xFFFF;

inline Floats splat(float value) { return _mm512_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ) != 0; }

inline Floats load_fp16(const Half* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void store_fp16(Half* to, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

inline void store_low_bytes(void* to, Ints values) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(kAllLanes, __m512i(values)));
}

inline Ints look_up(const std::uint8_t (&table)[16], Ints nibbles) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Ints(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAllLanes, entries), __m512i(nibbles)));
}

template <int WeightBits>
struct ByteDot {
  static constexpr int kZeroPoint = 0;

  static Ints init_sums(Ints start) { return start; }
  static Ints finish_sums(Ints sums, Ints) { return sums; }
  static Ints add(Ints sums, Ints weights, Ints values) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(values)));
  }
};

}  // namespace headrace::HEADRACE_ISA
