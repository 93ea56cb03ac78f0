// Elementwise kernels, which work on one row at a time. The output may be any input of the same width.
#include "kernels/activations.h"
#include "kernels/entry_points.h"

namespace headrace::HEADRACE_ISA {
namespace {

HEADRACE_INLINE Floats activated(Floats x, UngatedActivation activation) {
  switch (activation) {
    case UngatedActivation::kGelu:
      return gelu(x);
    case UngatedActivation::kGeluTanh:
      return gelu_tanh(x);
    case UngatedActivation::kQuickGelu:
      return swish(x, splat(1.702f));
    case UngatedActivation::kTanh:
      return fast_tanh(x);
    case UngatedActivation::kSigmoid:
      return 1.0f / (1.0f + exp2(min(splat(126), x * -kLog2E)));
    case UngatedActivation::kSilu:
      return swish(x, splat(1));
    case UngatedActivation::kRelu2:
      return max(splat(0), x) * max(splat(0), x);
    case UngatedActivation::kIdentity:
      break;
  }
  return x;
}

}  // namespace

void activate(const float* input, Index width, UngatedActivation activation, float* output) {
  for (Index i = 0; i < width; i += kLanes) store(output + i, activated(load(input + i), activation));
}

void apply_gate(const float* input, Index width, Broadcast gate, UngatedActivation activation, float* output) {
  if (gate.is_scalar) {
    const float factor = activated(splat(*gate.values), activation)[0];
    return scale_add(input, width, {&factor, true}, nullptr, output);
  }
  for (Index i = 0; i < width; i += kLanes) {
    store(output + i, activated(load(gate.values + i), activation) * load(input + i));
  }
}

void scale_add(const float* input, Index width, Broadcast scale, const float* addend, float* output) {
  const Floats first = splat(*scale.values);
  for (Index i = 0; i < width; i += kLanes) {
    const Floats scaled = load(input + i) * (scale.is_scalar ? first : load(scale.values + i));
    store(output + i, addend ? scaled + load(addend + i) : scaled);
  }
}

void clamp_row(const float* input, Index width, float low, float high, float* output) {
  for (Index i = 0; i < width; i += kLanes) store(output + i, min(splat(high), max(splat(low), load(input + i))));
}

}  // namespace headrace::HEADRACE_ISA
