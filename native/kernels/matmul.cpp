// Chooses the matmul kernel for a weight format, and applies the epilogue: bias, LoRA terms, activation and residual.
#include "kernels/activations.h"
#include "kernels/matmul_tiles.h"

namespace headrace::HEADRACE_ISA {
namespace {

// Implements `epilogue` (see matmul_tiles.h) for one activation. `Whole` means that every lane of both panels is a real
// output column, so that whole vectors can be loaded and stored.
template <GatedActivation kActivation, bool Whole>
void epilogue_rows(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel) {
  constexpr bool kGated = kActivation != GatedActivation::kNone;
  Index columns[2], counts[2];
  Floats biases[2];
  for (int v = 0; v < 2; ++v) {
    columns[v] = task.strips[v].column + panel * kLanes;
    counts[v] = Whole ? kLanes : task.strips[v].end_column - columns[v];
    biases[v] = task.bias ? load(task.bias + columns[v]) : Floats{};
  }
  const Rows output = task.output, residual = task.residual;
  const float* const* lora_terms = task.lora_terms;
  for (Index row = first_row; row < first_row + rows; ++row, sums += stride) {
    const float* lora_term = lora_terms ? lora_terms[row] : nullptr;
    Floats values[2];
    HEADRACE_UNROLL
    for (int v = 0; v < 2; ++v) {
      values[v] = load(sums + v * kLanes) + biases[v];
      if (lora_term) values[v] += load_first(counts[v], lora_term + columns[v]);
      if (!kGated && residual.data)
        values[v] += load_first(counts[v], residual.data + row * residual.stride + columns[v]);
    }
    float* to = output.data + row * output.stride;
    store_first(counts[0], to + columns[0], kGated ? gated<kActivation>(values[0], values[1]) : values[0]);
    if (!kGated) store_first(counts[1], to + columns[1], values[1]);
  }
}

template <GatedActivation kActivation>
constexpr auto epilogue_for(bool whole) {
  return whole ? epilogue_rows<kActivation, true> : epilogue_rows<kActivation, false>;
}

}  // namespace

void epilogue(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel) {
  const bool whole = task.strips[1].column + (panel + 1) * kLanes <= task.strips[1].end_column;
  const auto write = task.activation == GatedActivation::kNone       ? epilogue_for<GatedActivation::kNone>(whole)
                     : task.activation == GatedActivation::kSilu     ? epilogue_for<GatedActivation::kSilu>(whole)
                     : task.activation == GatedActivation::kGeluTanh ? epilogue_for<GatedActivation::kGeluTanh>(whole)
                                                                     : epilogue_for<GatedActivation::kClamped>(whole);
  write(task, sums, stride, first_row, rows, panel);
}

MatmulConfig matmul_config(Format format) {
#ifdef HEADRACE_NO_8_BIT_DOTS
  if (format == Format::kInt8) format = Format::kInt8A16;
#endif
  if (format >= Format::kInt8A16) return {Operand::kInt16, kIntegerTileRows};
  if (format >= Format::kInt8 && format <= Format::kInt4Offset) return {Operand::kInt8, kIntegerTileRows};
#ifdef HEADRACE_BFLOAT16_DOTS
  if (format == Format::kBfloat16) return {Operand::kBfloat16, kFloatTileRows};
#endif
  return {Operand::kFloat32, kFloatTileRows};
}

void matmul(const MatmulTask& task) {
  if (matmul_config(task.format).operand == Operand::kInt16) return multiply_a16(task);
  (matmul_config(task.format).operand == Operand::kInt8 ? multiply_integers : multiply_floats)(task);
}

}  // namespace headrace::HEADRACE_ISA
