// 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "kernels/kernels.h"

namespace headrace::neon {

constexpr Index kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kTileRows = 8;

using Floats = float __attribute__((vector_size(16)));

inline Floats splat(float value) { return vdupq_n_f32(value); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline bool any_at_least(Floats a, Floats b) { return vmaxvq_u32(vcgeq_f32(a, b)) != 0; }

inline Floats load_halves(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
inline void store_halves(Half* to, Floats values) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values))); }

}  // namespace headrace::neon
