// Activation functions, and the tanh of soft caps. All of them propagate NaN.
#pragma once

#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {

// Returns `x` times the sigmoid of `slope * x`.
inline Floats swish(Floats x, Floats slope) { return x / (1.0f + exp2(min(splat(126), x * (slope * -kLog2E)))); }

inline Floats gelu_tanh(Floats x) {
  constexpr float kSlope = 2 * 0.79788456f;
  return swish(x, multiply_add(x * x, splat(kSlope * 0.044715f), splat(kSlope)));
}

// The erf form of GELU. The tail of the normal distribution is approximated by formula 7.1.26 of Abramowitz and Stegun,
// which is accurate to 1e-7.
inline Floats gelu(Floats x) {
  const Floats t = 1.0f / multiply_add(max(x, -x), splat(0.3275911f * 0.70710678f), splat(1));
  Floats series = multiply_add(splat(1.061405429f), t, splat(-1.453152027f));
  series = multiply_add(series, t, splat(1.421413741f));
  series = multiply_add(series, t, splat(-0.284496736f));
  series = multiply_add(series, t, splat(0.254829592f));
  const Floats tail = 0.5f * t * series * exp2(x * x * (-0.5f * kLog2E));
  return x * (x < splat(0) ? tail : 1.0f - tail);
}

inline Floats fast_tanh(Floats x) { return 1.0f - 2.0f / (exp2(min(splat(126), x * (2 * kLog2E))) + 1.0f); }

// Applies the activation to `gate`, and multiplies the result by `up`. The last case is gpt-oss's clamped SwiGLU.
template <GatedActivation kActivation>
HEADRACE_INLINE Floats gated(Floats gate, Floats up) {
  if constexpr (kActivation == GatedActivation::kSilu) return swish(gate, splat(1)) * up;
  if constexpr (kActivation == GatedActivation::kGeluTanh) return gelu_tanh(gate) * up;
  constexpr float kLimit = 7, kSlope = 1.702f;
  return swish(min(splat(kLimit), gate), splat(kSlope)) * (max(splat(-kLimit), min(splat(kLimit), up)) + 1.0f);
}

}  // namespace headrace::HEADRACE_ISA
