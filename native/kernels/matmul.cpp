// Chooses a format's arithmetic, and applies bias, adapter, gate and residual to its sums.
#include "kernels/sweep.h"

namespace headrace::HEADRACE_ISA {
namespace {

Floats silu(Floats x) { return x / (1.0f + exp2(min(splat(126), x * -kLog2E))); }

}  // namespace

void finish(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel) {
  const Index columns[2] = {task.strips[0].column + panel * kLanes, task.strips[1].column + panel * kLanes};
  const Index counts[2] = {task.strips[0].end_column - columns[0], task.strips[1].end_column - columns[1]};
  const Floats biases[2] = {task.bias ? load(task.bias + columns[0]) : Floats{},
                            task.bias ? load(task.bias + columns[1]) : Floats{}};
  const Rows output = task.output, residual = task.residual;
  const bool gated = task.activation != Activation::kNone;
  for (Index row = first_row; row < first_row + rows; ++row, sums += stride) {
    const float* addend = task.addends ? task.addends[row] : nullptr;
    Floats values[2];
    HEADRACE_UNROLL
    for (int v = 0; v < 2; ++v) {
      values[v] = load(sums + v * kLanes) + biases[v];
      if (addend) values[v] += load_first(counts[v], addend + columns[v]);
      if (residual.data) values[v] += load_first(counts[v], residual.data + row * residual.stride + columns[v]);
    }
    float* to = output.data + row * output.stride;
    store_first(counts[0], to + columns[0], gated ? silu(values[0]) * values[1] : values[0]);
    if (!gated) store_first(counts[1], to + columns[1], values[1]);
  }
}

Arithmetic arithmetic(Format format) {
  if (kLayouts[static_cast<int>(format)].scales) return {Operand::kBytes, kIntegerTileRows};
#ifdef HEADRACE_BFLOAT16_DOTS
  if (format == Format::kBfloat16) return {Operand::kBfloats, kTileRows};
#endif
  return {Operand::kFloats, kTileRows};
}

void matmul(const MatmulTask& task) {
  (arithmetic(task.format).operand == Operand::kBytes ? multiply_integers : multiply_floats)(task);
}

}  // namespace headrace::HEADRACE_ISA
