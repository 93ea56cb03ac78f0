// Kernels that work on one token at a time.
#include "kernels/entries.h"
#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {
namespace {

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
Floats gelu(Floats x) {
  const Floats t = 1.0f / multiply_add(max(x, -x), splat(0.3275911f * 0.70710678f), splat(1));
  Floats series = multiply_add(splat(1.061405429f), t, splat(-1.453152027f));
  series = multiply_add(series, t, splat(1.421413741f));
  series = multiply_add(series, t, splat(-0.284496736f));
  series = multiply_add(series, t, splat(0.254829592f));
  const Floats tail = 0.5f * t * series * exp2(x * x * (-0.5f * kLog2E));
  return x * (x < splat(0) ? tail : 1.0f - tail);
}

Floats hyperbolic_tangent(Floats x) { return 1.0f - 2.0f / (exp2(min(splat(126), x * (2 * kLog2E))) + 1.0f); }

}  // namespace

void rms_norm(const float* input, Index width, Norm norm, float* output) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats x = i + kLanes <= width ? load(input + i) : keep_first(width - i, load(input + i), 0);
    squares = multiply_add(x, x, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + norm.eps);
  for (Index i = 0; i < width; i += kLanes) store(output + i, load(input + i) * factor * load(norm.weight + i));
}

void layer_norm(const float* input, Index width, Norm norm, const float* bias, float* output) {
  Floats sums{};
  for (Index i = 0; i < width; i += kLanes) sums += keep_first(width - i, load(input + i), 0);
  const float mean = sum_of(sums) / static_cast<float>(width);
  for (Index i = 0; i < width; i += kLanes) store(output + i, load(input + i) - mean);
  rms_norm(output, width, norm, output);
  for (Index i = 0; i < width; i += kLanes) store(output + i, load(output + i) + load(bias + i));
}

void activate(const float* input, Index width, Curve curve, float* output) {
  for (Index i = 0; i < width; i += kLanes) {
    const Floats x = load(input + i);
    store(output + i, curve == Curve::kGelu ? gelu(x) : hyperbolic_tangent(x));
  }
}

}  // namespace headrace::HEADRACE_ISA
