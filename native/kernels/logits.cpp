// The sampler's vectorized passes over the whole vocabulary.
#include "kernels/entry_points.h"
#include "kernels/int_vector.h"

namespace headrace::HEADRACE_ISA {
namespace {

// Sums are kept in float32 for this many terms, which loses little precision, and are then added to a double.
constexpr Index kTermsPerSum = 32 * kLanes;

Floats load_logits(const float* logits, Index at, Index count) {
  return at + kLanes <= count ? load(logits + at) : keep_first(count - at, load(logits + at), -kInfinity);
}

}  // namespace

MaxLogit max_logit(const float* logits, Index count) {
  Floats highest = splat(-kInfinity);
  Bits invalid{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats values = load_logits(logits, i, count);
    highest = max(values, highest);
    invalid |= ~Bits(values < kInfinity);
  }
  return {max_of(highest), !any_at_least(Floats(invalid & Bits(splat(1))), splat(1))};
}

Index find_in_range(const float* values, Index from, Index count, float floor, float ceiling) {
  for (; from < count; from += kLanes) {
    const Floats chunk = load(values + from);
    if (any_at_least(chunk < ceiling ? chunk : splat(-kInfinity), splat(floor))) break;
  }
  while (from < count && !(values[from] >= floor && values[from] < ceiling)) ++from;
  return min(from, count);
}

void apply_mask(float* logits, Index count, const char* allowed) {
  static constexpr std::int32_t kLaneBits[kMaxLanes] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                        256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  for (Index i = 0; i < count; i += kLanes) {
    std::uint16_t bits;
    __builtin_memcpy(&bits, allowed + i / 8, sizeof bits);
    store(logits + i, (load_ints(kLaneBits) & (bits >> i % 8)) != 0 ? load(logits + i) : splat(-kInfinity));
  }
}

double exp_weights(const float* logits, Index count, float max_logit, float inv_temperature, float* weights) {
  double total = 0;
  for (Index start = 0; start < count; start += kTermsPerSum) {
    Floats sums{};
    for (Index i = start; i < min(start + kTermsPerSum, count); i += kLanes) {
      const Floats weight = exp2((load_logits(logits, i, count) - max_logit) * inv_temperature * kLog2E);
      store(weights + i, weight);
      sums += weight;
    }
    total += sum_of(sums);
  }
  return total;
}

double sum_at_least(const float* weights, Index count, float floor) {
  const auto above_floor = [&](Floats chunk) { return chunk >= floor ? chunk : Floats{}; };
  double total = 0;
  Index i = 0;
  for (; i + kTermsPerSum <= count; i += kTermsPerSum) {
    Floats sums[4] = {};
    for (Index at = i; at < i + kTermsPerSum; at += 4 * kLanes) {
      HEADRACE_UNROLL
      for (int v = 0; v < 4; ++v) sums[v] += above_floor(load(weights + at + v * kLanes));
    }
    total += sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  Floats rest{};
  for (; i < count; i += kLanes) rest += above_floor(keep_first(count - i, load(weights + i), 0));
  return total + sum_of(rest);
}

}  // namespace headrace::HEADRACE_ISA
