// Converts activations to the form that a matmul reads.
#include "kernels/entry_points.h"
#include "kernels/formats.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kVectors = kBlockDepth / kLanes;

using Values = Floats[kVectors];

// Calls `body(values, row)` for each row, with the row's block of kBlockDepth activations from column `start` on.
// Columns past the end of the row are zero.
template <class Body>
HEADRACE_INLINE void for_each_row(const PrepareTask& task, Index start, Body body) {
  const Index left = task.width - start;
  for (Index row = 0; row < task.count; ++row) {
    const float* from = task.rows[row] + start;
    Values values;
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = load_first(left - v * kLanes, from + v * kLanes);
    body(values, row);
  }
}

// Sets each row's scale so that the row's block fits within +-`Largest`, and writes the inverse of each scale to
// `inverses`. This is a separate pass over the rows because finding one scale is a long chain of dependent
// instructions, and the processor can overlap the chains of different rows.
template <int Largest, class Block>
HEADRACE_INLINE void find_scales(const PrepareTask& task, Index start, Block* blocks, float* inverses) {
  for_each_row(task, start, [&](const Values& values, Index row) {
    // Compared as integers, a NaN is larger than any number, so it propagates to the scale.
    const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
    Ints magnitudes{};
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) magnitudes = larger(magnitudes, Ints(values[v]) & 0x7FFFFFFF);
    const float max_abs = Floats(reduce_to_all_lanes(magnitudes, larger))[0];
    blocks[row].scale = max_abs * (1.0f / Largest);
    inverses[row] = Largest / (max_abs + 0x1p-100f);
  });
}

void write_int16(const PrepareTask& task, Index start, Int16Block* blocks) {
  float inverses[kMaxTileRows];
  find_scales<16383>(task, start, blocks, inverses);
  for_each_row(task, start, [&](const Values& values, Index row) {
    Floats sums{};
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Floats first = values[v], second = values[v + 1];
      int16::write(blocks[row].values + v * kLanes, int16::rounded(first * inverses[row], second * inverses[row]));
      sums += first + second;
    }
    blocks[row].sum = sum_of(sums);
  });
}

void write_int8(const PrepareTask& task, Index start, Int8Block* blocks) {
  float inverses[kMaxTileRows];
  find_scales<127>(task, start, blocks, inverses);
  for_each_row(task, start, [&](const Values& values, Index row) {
    Int8Block& block = blocks[row];
    Bits sums{};  // the sum of all values in the low 16 bits, and of the first half in the high 16
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints rounded = round_to_int(values[v] * inverses[row]);
      store_low_bytes(block.values + v * kLanes, rounded);
      sums += Bits(rounded) * (2 * v < kVectors ? 0x10001 : 1);
    }
    const std::uint32_t packed = reduce_to_all_lanes(sums, [](Bits a, Bits b) { return a + b; })[0];
    const std::int16_t total = static_cast<std::int16_t>(packed);
    block.sum = total * block.scale;
    block.neg_half_sum = static_cast<std::int16_t>((total - packed) >> 16);
    block.neg_sum = -total;
  });
}

void write_floats(const PrepareTask& task, Index start, float* blocks) {
  for_each_row(task, start, [&](const Values& values, Index row) {
#ifdef HEADRACE_BFLOAT16_DOTS
    if (task.operand == Operand::kBfloat16)
      return store(blocks + row * kFloatSteps, round_to_pairs(values[0], values[1]));
#endif
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Index block = v * kLanes / kFloatSteps, place = v * kLanes % kFloatSteps;
      store(blocks + (block * task.count + row) * kFloatSteps + place, values[v]);
    }
  });
}

}  // namespace

void prepare(const PrepareTask& task) {
  std::byte* blocks = task.output;
  for (Index start = 0; start < task.width; start += kBlockDepth) {
    if (task.operand == Operand::kInt8) {
      write_int8(task, start, reinterpret_cast<Int8Block*>(blocks));
    } else if (task.operand == Operand::kInt16) {
      write_int16(task, start, reinterpret_cast<Int16Block*>(blocks));
    } else {
      write_floats(task, start, reinterpret_cast<float*>(blocks));
    }
    blocks += task.count * kOperandBytes[static_cast<int>(task.operand)];
  }
}

}  // namespace headrace::HEADRACE_ISA
