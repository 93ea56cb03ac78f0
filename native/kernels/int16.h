// Arithmetic on int16 values, two to a lane. The sums are exact, so their order does not affect the result.
#pragma once

#include "kernels/int_vector.h"

namespace headrace::HEADRACE_ISA::int16 {

using Pairs = std::int16_t __attribute__((vector_size(sizeof(Floats))));

constexpr Index kCount = 2 * kLanes;  // the elements in a vector
constexpr float kMax = 32767;

inline Pairs read(const std::int16_t* from) { return Pairs(load(from)); }
inline void write(std::int16_t* to, Pairs values) { __builtin_memcpy(to, &values, sizeof values); }

// Keeps the compiler from loading a vector again for each use.
inline Pairs in_register(Pairs values) {
#if defined(__AVX2__)
  asm("" : "+v"(values));
#endif
  return values;
}

// Each instruction set defines three functions. `read` loads int8 values and widens them to int16. `dot` multiplies two
// vectors element by element, and adds each lane's two products to that lane of `sums`. `rounded` rounds two float
// vectors into one int16 vector, `first` and then `second`, and gives garbage for values out of range.
#if defined(__AVX512VNNI__)

inline Pairs read(const std::int8_t* from) {
  return Pairs(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
}

inline Ints dot(Pairs a, Pairs b, Ints sums) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // around the intrinsic, GCC 12 copies and spills sums
  return sums;
}

inline Pairs rounded(Floats first, Floats second) {
  const __m512i packed =
      _mm512_packs_epi32(_mm512_maskz_cvtps_epi32(kAllLanes, first), _mm512_maskz_cvtps_epi32(kAllLanes, second));
  return Pairs(__builtin_shufflevector(packed, packed, 0, 2, 4, 6, 1, 3, 5, 7));
}

#elif defined(__AVX2__)

inline Pairs read(const std::int8_t* from) {
  return Pairs(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline Ints dot(Pairs a, Pairs b, Ints sums) {
  sums = Ints(Bits(sums) + Bits(_mm256_madd_epi16(__m256i(a), __m256i(b))));  // garbage in the padding may overflow
  prevent_reassociation(sums);
  return sums;
}

inline Pairs rounded(Floats first, Floats second) {
  const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  return Pairs(_mm256_permute4x64_epi64(packed, 0b11'01'10'00));
}

#elif defined(HEADRACE_NEON)

inline Pairs read(const std::int8_t* from) { return vmovl_s8(vld1_s8(from)); }

inline Ints dot(Pairs a, Pairs b, Ints sums) {
  // The compiler shuffles each operand once, however often a tile uses it.
  const auto deinterleaved = [](Pairs x) { return __builtin_shufflevector(x, x, 0, 2, 4, 6, 1, 3, 5, 7); };
  a = deinterleaved(a), b = deinterleaved(b);
  return Ints(vmlal_high_s16(vmlal_s16(int32x4_t(sums), vget_low_s16(a), vget_low_s16(b)), a, b));
}

inline Pairs rounded(Floats first, Floats second) {
  return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(first)), vcvtnq_s32_f32(second));
}

#else

inline Pairs read(const std::int8_t* from) {
  std::int8_t __attribute__((vector_size(kCount))) bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Pairs);
}

inline Ints dot(Pairs a, Pairs b, Ints sums) {
  const auto low = [](Pairs x) { return Ints(Bits(x) << 16) >> 16; };
  const auto high = [](Pairs x) { return Ints(x) >> 16; };
  return Ints(Bits(sums) + Bits(low(a) * low(b)) + Bits(high(a) * high(b)));  // garbage in the padding may overflow
}

inline Pairs rounded(Floats first, Floats second) {
  const Ints a = round_to_int(first), b = round_to_int(second);
  Pairs pairs{};
  for (int lane = 0; lane < kLanes; ++lane) pairs[lane] = a[lane], pairs[kLanes + lane] = b[lane];
  return pairs;
}

#endif

// The accumulators of a small int16 matmul, which stay in registers: `TileRows` rows by `Width` vectors of columns.
template <int TileRows, int Width>
struct PairTile {
  Ints sums[TileRows][Width] = {};

  // Advances the matmul by two inputs. `pair_of(row)` points to a row's two int16 values, and `vector(v)` returns the
  // two matching values of every column in vector `v`.
  template <class FindPair, class ReadVector>
  HEADRACE_INLINE void add(FindPair pair_of, ReadVector vector) {
    Pairs loaded[Width];
    HEADRACE_UNROLL
    for (int v = 0; v < Width; ++v) loaded[v] = in_register(vector(v));
    HEADRACE_UNROLL
    for (int row = 0; row < TileRows; ++row) {
      const auto pair = Pairs(splat_int32(pair_of(row)));
      HEADRACE_UNROLL
      for (int v = 0; v < Width; ++v) sums[row][v] = dot(pair, loaded[v], sums[row][v]);
    }
  }

  // Converts each sum to float, and stores `finish(v, sum)`. The rows are `stride` floats apart.
  template <class Finish>
  HEADRACE_INLINE void store_to(float* to, Index stride, Finish finish) const {
    HEADRACE_UNROLL
    for (int v = 0; v < Width; ++v) {
      HEADRACE_UNROLL
      for (int row = 0; row < TileRows; ++row) {
        store(to + row * stride + v * kLanes, finish(v, to_floats(sums[row][v])));
      }
    }
  }
};

// Quantizes a head to integers whose magnitude is at most `largest`, and returns their scale. The output is padded to a
// whole vector. The scale is always positive, and it is finite if the head is finite.
inline float quantize(const float* head, Index size, float largest, std::int16_t* to) {
  constexpr float kMaxNorm = 46000;  // the dot product of two vectors with this norm fits in 32 bits
  constexpr float kMinScale = 1e-20f;
  Floats squares{}, max_abs{};
  for (Index i = 0; i < size; i += kLanes) {
    const Floats values = i + kLanes <= size ? load(head + i) : keep_first(size - i, load(head + i), 0);
    squares = multiply_add(values, values, squares);
    max_abs = max(max(values, -values), max_abs);
  }
  const float by_max = max_of(max_abs) / largest + kMinScale, by_norm = __builtin_sqrtf(sum_of(squares)) / kMaxNorm;
  const float scale = by_max > by_norm ? by_max : by_norm, factor = 1 / scale;
  for (Index i = 0; i < size; i += kCount) {
    write(to + i, rounded(load(head + i) * factor, load(head + i + kLanes) * factor));
  }
  return scale;
}

}  // namespace headrace::HEADRACE_ISA::int16
