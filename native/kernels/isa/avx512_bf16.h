// AVX-512 with bfloat16 dot products.
#pragma once

#include "kernels/isa/avx512.h"

#define HEADRACE_BFLOAT16_DOTS

namespace headrace::avx512_bf16 {

// Each lane of `a` and `b` holds two bfloat16 values. Adds both of their products to that lane of `sums`.
inline Floats dot_pairs(Floats a, Floats b, Floats sums) { return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b)); }

// Returns the values of `first` and then those of `second`, rounded to the nearest bfloat16.
inline Floats round_to_pairs(Floats first, Floats second) { return Floats(_mm512_cvtne2ps_pbh(second, first)); }

}  // namespace headrace::avx512_bf16
