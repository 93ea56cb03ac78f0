// Chooses a format's arithmetic, and applies bias, adapter, gate and residual to its sums.
#include "kernels/curves.h"
#include "kernels/sweep.h"

namespace headrace::HEADRACE_ISA {
namespace {

// `Whole` panels lie wholly within their strips.
template <Activation kActivation, bool Whole>
void finish_rows(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel) {
  constexpr bool kGated = kActivation != Activation::kNone;
  Index columns[2], counts[2];
  Floats biases[2];
  for (int v = 0; v < 2; ++v) {
    columns[v] = task.strips[v].column + panel * kLanes;
    counts[v] = Whole ? kLanes : task.strips[v].end_column - columns[v];
    biases[v] = task.bias ? load(task.bias + columns[v]) : Floats{};
  }
  const Rows output = task.output, residual = task.residual;
  const float* const* addends = task.addends;
  for (Index row = first_row; row < first_row + rows; ++row, sums += stride) {
    const float* addend = addends ? addends[row] : nullptr;
    Floats values[2];
    HEADRACE_UNROLL
    for (int v = 0; v < 2; ++v) {
      values[v] = load(sums + v * kLanes) + biases[v];
      if (addend) values[v] += load_first(counts[v], addend + columns[v]);
      if (!kGated && residual.data)
        values[v] += load_first(counts[v], residual.data + row * residual.stride + columns[v]);
    }
    float* to = output.data + row * output.stride;
    store_first(counts[0], to + columns[0], kGated ? gated<kActivation>(values[0], values[1]) : values[0]);
    if (!kGated) store_first(counts[1], to + columns[1], values[1]);
  }
}

template <Activation kActivation>
constexpr auto finisher(bool whole) {
  return whole ? finish_rows<kActivation, true> : finish_rows<kActivation, false>;
}

}  // namespace

void finish(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel) {
  const bool whole = task.strips[1].column + (panel + 1) * kLanes <= task.strips[1].end_column;
  const auto write = task.activation == Activation::kNone       ? finisher<Activation::kNone>(whole)
                     : task.activation == Activation::kSilu     ? finisher<Activation::kSilu>(whole)
                     : task.activation == Activation::kGeluTanh ? finisher<Activation::kGeluTanh>(whole)
                                                                : finisher<Activation::kClamped>(whole);
  write(task, sums, stride, first_row, rows, panel);
}

Arithmetic arithmetic(Format format) {
#ifdef HEADRACE_NO_8_BIT_DOTS
  if (format == Format::kInt8) format = Format::kInt8Fine;
#endif
  if (format >= Format::kInt8Fine) return {Operand::kShorts, kIntegerTileRows};
  if (format >= Format::kInt8 && format <= Format::kInt4Offset) return {Operand::kBytes, kIntegerTileRows};
#ifdef HEADRACE_BFLOAT16_DOTS
  if (format == Format::kBfloat16) return {Operand::kBfloats, kTileRows};
#endif
  return {Operand::kFloats, kTileRows};
}

void matmul(const MatmulTask& task) {
  if (arithmetic(task.format).operand == Operand::kShorts) return multiply_fine(task);
  (arithmetic(task.format).operand == Operand::kBytes ? multiply_integers : multiply_floats)(task);
}

}  // namespace headrace::HEADRACE_ISA
