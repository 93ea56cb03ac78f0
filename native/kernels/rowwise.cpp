// Norms and the soft cap, which work on one row at a time.
#include "kernels/activations.h"
#include "kernels/entry_points.h"

namespace headrace::HEADRACE_ISA {

float sum_of_squares(const float* input, Index width) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats x = i + kLanes <= width ? load(input + i) : keep_first(width - i, load(input + i), 0);
    squares = multiply_add(x, x, squares);
  }
  return sum_of(squares);
}

void normalize(const float* input, Index width, float mean_square, Norm norm, float* output) {
  const float factor = 1 / __builtin_sqrtf(mean_square + norm.eps);
  for (Index i = 0; i < width; i += kLanes) {
    store_first(width - i, output + i, load(input + i) * factor * load(norm.weight + i));
  }
}

void rms_norm(const float* input, Index width, Norm norm, const float* addend, float* output) {
  const float factor = 1 / __builtin_sqrtf(sum_of_squares(input, width) / static_cast<float>(width) + norm.eps);
  for (Index i = 0; i < width; i += kLanes) {
    const Floats normed = load(input + i) * factor * load(norm.weight + i);
    store(output + i, addend ? normed + load(addend + i) : normed);
  }
}

void layer_norm(const float* input, Index width, Norm norm, const float* bias, float* output) {
  Floats sums{};
  for (Index i = 0; i < width; i += kLanes) sums += keep_first(width - i, load(input + i), 0);
  const float mean = sum_of(sums) / static_cast<float>(width);
  for (Index i = 0; i < width; i += kLanes) store(output + i, load(input + i) - mean);
  rms_norm(output, width, norm, bias, output);
}

void soft_cap(float* values, Index count, float cap) {
  for (Index i = 0; i < count; i += kLanes) store(values + i, fast_tanh(load(values + i) * (1 / cap)) * cap);
}

}  // namespace headrace::HEADRACE_ISA
