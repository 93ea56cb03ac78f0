// The sampler's passes over a whole vocabulary.
#include "kernels/entries.h"
#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {
namespace {

Floats load_logits(const float* logits, Index at, Index count) {
  return at + kLanes <= count ? load(logits + at) : keep_first(count - at, load(logits + at), -kInfinity);
}

}  // namespace

Peak peak(const float* logits, Index count) {
  Floats highest = splat(-kInfinity);
  Bits unsound{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats values = load_logits(logits, i, count);
    highest = max(values, highest);
    unsound |= ~Bits(values < kInfinity);
  }
  return {max_of(highest), !any_at_least(Floats(unsound & Bits(splat(1))), splat(1))};
}

Index find(const float* values, Index from, Index count, float floor) {
  while (from < count && !any_at_least(load(values + from), splat(floor))) from += kLanes;
  while (from < count && values[from] < floor) ++from;
  return min(from, count);
}

double weigh(const float* logits, Index count, float peak, float coldness, float* weights) {
  constexpr Index kRun = 32 * kLanes;  // few enough terms for a float32 sum
  double total = 0;
  for (Index start = 0; start < count; start += kRun) {
    Floats sums{};
    for (Index i = start; i < min(start + kRun, count); i += kLanes) {
      const Floats weight = exp2((load_logits(logits, i, count) - peak) * coldness * kLog2E);
      store(weights + i, weight);
      sums += weight;
    }
    total += sum_of(sums);
  }
  return total;
}

}  // namespace headrace::HEADRACE_ISA
