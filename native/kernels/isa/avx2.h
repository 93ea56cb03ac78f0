// x86 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

namespace headrace::avx2 {

constexpr Index kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kTileRows = 6;

using Floats = float __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any_at_least(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)) != 0; }

inline Floats load_halves(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_halves(Half* to, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace headrace::avx2
