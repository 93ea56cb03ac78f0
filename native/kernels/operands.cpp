// Converts activations to the form that a matmul reads.
#include "kernels/entries.h"
#include "kernels/formats.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kVectors = kBlockDepth / kLanes;

HEADRACE_INLINE void quantize_block(const Floats (&values)[kVectors], ByteBlock& block) {
  Floats sizes{}, unsound{};
  HEADRACE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    sizes = max(sizes, max(values[v], -values[v]));
    unsound += values[v] * 0;
  }
  const float peak = max_of(sizes);
  const float inverse = peak > 0x1p-100f ? 127 / peak : 0;
  // Small whole numbers add up exactly as floats. A NaN or an infinity spoils the sum, and through it the scale.
  Floats halves[2] = {Floats{}, unsound};
  HEADRACE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Ints whole = nearest(values[v] * inverse);
    store_low_bytes(block.values + v * kLanes, whole);
    halves[2 * v / kVectors] += to_floats(whole);
  }
  const float first = sum_of(halves[0]), both = sum_of(halves[0] + halves[1]);
  const bool sound = both == both;
  block.scale = sound ? peak * (1.0f / 127) : both;
  block.sum = both * block.scale;
  block.minus_first = sound ? -static_cast<std::int32_t>(first) : 0;
  block.minus_both = sound ? -static_cast<std::int32_t>(both) : 0;
}

// Calls `write(values, row, first)`, where `first` is the place of the tile's blocks at that depth.
template <Operand kOperand, class Write>
HEADRACE_INLINE void for_each_block(const PrepareTask& task, Write write) {
  std::byte* first = task.output;
  for (Index start = 0; start < task.width; start += kBlockDepth) {
    for (Index row = 0; row < task.count; ++row) {
      Floats values[kVectors];
      HEADRACE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = load_first(task.width - start - v * kLanes, task.rows[row] + start + v * kLanes);
      }
      write(values, row, first);
    }
    first += task.count * kOperandBytes[static_cast<int>(kOperand)];
  }
}

}  // namespace

void prepare(const PrepareTask& task) {
  using Values = const Floats(&)[kVectors];
  if (task.operand == Operand::kBytes) {
    return for_each_block<Operand::kBytes>(task, [](Values values, Index row, std::byte* first) {
      quantize_block(values, reinterpret_cast<ByteBlock*>(first)[row]);
    });
  }
#ifdef HEADRACE_BFLOAT16_DOTS
  if (task.operand == Operand::kBfloats) {
    return for_each_block<Operand::kBfloats>(task, [](Values values, Index row, std::byte* first) {
      store(reinterpret_cast<float*>(first) + row * kFloatSteps, round_to_pairs(values[0], values[1]));
    });
  }
#endif
  for_each_block<Operand::kFloats>(task, [&](Values values, Index row, std::byte* first) {
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index block = v * kLanes / kFloatSteps, place = v * kLanes % kFloatSteps;
      store(reinterpret_cast<float*>(first) + (block * task.count + row) * kFloatSteps + place, values[v]);
    }
  });
}

}  // namespace headrace::HEADRACE_ISA
