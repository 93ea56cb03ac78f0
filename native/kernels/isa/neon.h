// The primitives for 64-bit Arm, with or without the dot product extension. kernels/vector.h describes each one.
#pragma once

#include <arm_neon.h>

#include "kernels/kernels.h"

#define HEADRACE_NEON  // the portable kernels are built for Arm too, and do not include arm_neon.h

namespace headrace::HEADRACE_ISA {

constexpr Index kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kFloatTileRows = 8;
constexpr int kIntegerTileRows = 8;

using Floats = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

inline Floats splat(float value) { return vdupq_n_f32(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline bool any_at_least(Floats a, Floats b) { return vmaxvq_u32(vcgeq_f32(a, b)) != 0; }

inline Floats load_fp16(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
inline void store_fp16(Half* to, Floats values) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values))); }

inline void store_low_bytes(void* to, Ints values) {
  const int16x4_t narrowed = vmovn_s32(int32x4_t(values));
  const int8x8_t bytes = vmovn_s16(vcombine_s16(narrowed, narrowed));
  __builtin_memcpy(to, &bytes, kLanes);
}

inline Ints look_up(const std::uint8_t (&table)[16], Ints nibbles) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(nibbles)));
}

template <int WeightBits>
struct ByteDot {
  static constexpr int kZeroPoint = WeightBits == 8 ? 128 : 0;

  static Ints init_sums(Ints start) { return start; }
  static Ints finish_sums(Ints sums, Ints) { return sums; }

  static Ints add(Ints sums, Ints weights, Ints values) {
    // These instructions take signed bytes. For 8-bit weights, XOR with 0x80 subtracts the zero point of 128.
    const int8x16_t a = veorq_s8(int8x16_t(weights), vdupq_n_s8(-kZeroPoint)), b = int8x16_t(values);
#ifdef __ARM_FEATURE_DOTPROD
    return Ints(vdotq_s32(int32x4_t(sums), a, b));
#else
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return Ints(vpadalq_s16(int32x4_t(sums), pairs));
#endif
  }
};

}  // namespace headrace::HEADRACE_ISA
