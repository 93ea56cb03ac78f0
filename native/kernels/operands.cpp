// Converts activations to the form that a matmul reads.
#include "kernels/entries.h"
#include "kernels/formats.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kVectors = kBlockDepth / kLanes;

using Values = Floats[kVectors];

// Calls `body(values, row)` for each row's block at `start`.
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

// Sets the scale that brings each row's block within `Largest`, and writes its inverse. This is a pass of its own over
// the rows, since each step of a pass waits for the one before.
template <int Largest, class Block>
HEADRACE_INLINE void find_scales(const PrepareTask& task, Index start, Block* blocks, float* inverses) {
  for_each_row(task, start, [&](const Values& values, Index row) {
    // As bits, a NaN is larger than any number, so it reaches the scale.
    const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
    Ints sizes{};
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) sizes = larger(sizes, Ints(values[v]) & 0x7FFFFFFF);
    const float peak = Floats(across_lanes(sizes, larger))[0];
    blocks[row].scale = peak * (1.0f / Largest);
    inverses[row] = Largest / (peak + 0x1p-100f);
  });
}

void write_shorts(const PrepareTask& task, Index start, ShortBlock* blocks) {
  float inverses[kMostTileRows];
  find_scales<16383>(task, start, blocks, inverses);
  for_each_row(task, start, [&](const Values& values, Index row) {
    Floats sums{};
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Floats first = values[v], second = values[v + 1];
      shorts::write(blocks[row].values + v * kLanes, shorts::rounded(first * inverses[row], second * inverses[row]));
      sums += first + second;
    }
    blocks[row].sum = sum_of(sums);
  });
}

void write_bytes(const PrepareTask& task, Index start, ByteBlock* blocks) {
  float inverses[kMostTileRows];
  find_scales<127>(task, start, blocks, inverses);
  for_each_row(task, start, [&](const Values& values, Index row) {
    ByteBlock& block = blocks[row];
    Bits sums{};  // of both halves in the low 16 bits, and of the first half above them
    HEADRACE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints whole = nearest(values[v] * inverses[row]);
      store_low_bytes(block.values + v * kLanes, whole);
      sums += Bits(whole) * (2 * v < kVectors ? 0x10001 : 1);
    }
    const std::uint32_t packed = across_lanes(sums, [](Bits a, Bits b) { return a + b; })[0];
    const std::int16_t both = static_cast<std::int16_t>(packed);
    block.sum = both * block.scale;
    block.minus_first = static_cast<std::int16_t>((both - packed) >> 16);
    block.minus_both = -both;
  });
}

void write_floats(const PrepareTask& task, Index start, float* blocks) {
  for_each_row(task, start, [&](const Values& values, Index row) {
#ifdef HEADRACE_BFLOAT16_DOTS
    if (task.operand == Operand::kBfloats)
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
    if (task.operand == Operand::kBytes) {
      write_bytes(task, start, reinterpret_cast<ByteBlock*>(blocks));
    } else if (task.operand == Operand::kShorts) {
      write_shorts(task, start, reinterpret_cast<ShortBlock*>(blocks));
    } else {
      write_floats(task, start, reinterpret_cast<float*>(blocks));
    }
    blocks += task.count * kOperandBytes[static_cast<int>(task.operand)];
  }
}

}  // namespace headrace::HEADRACE_ISA
