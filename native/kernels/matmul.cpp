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

// Implements `epilogue` for either pass of a gated matmul that has two. The biases and the LoRA terms have the gate's
// columns, and then the up projection's.
template <GatedActivation kActivation>
void epilogue_of_pass(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows,
                      Index panel) {
  const bool up = task.pass == MatmulPass::kUp;
  for (int v = 0; v < 2 && has_panel(task.strips[v], panel); ++v) {
    const Index column = task.strips[v].column + panel * kLanes, count = task.strips[v].end_column - column;
    const Index fused_column = up ? task.strips[1].end_column + column : column;
    const Floats bias = task.bias ? load(task.bias + fused_column) : Floats{};
    for (Index row = first_row; row < first_row + rows; ++row) {
      Floats values = load(sums + (row - first_row) * stride + v * kLanes) + bias;
      if (task.lora_terms && task.lora_terms[row]) values += load_first(count, task.lora_terms[row] + fused_column);
      float* to = task.output.data + row * task.output.stride + column;
      store_first(count, to, up ? values : gated<kActivation>(values, load_first(count, to)));
    }
  }
}

template <GatedActivation kActivation>
constexpr auto epilogue_for(const MatmulTask& task, Index panel) {
  if constexpr (kActivation != GatedActivation::kNone) {
    if (task.pass != MatmulPass::kOnly) return &epilogue_of_pass<kActivation>;
  }
  const bool whole = task.strips[1].column + (panel + 1) * kLanes <= task.strips[1].end_column;
  return whole ? &epilogue_rows<kActivation, true> : &epilogue_rows<kActivation, false>;
}

}  // namespace

void epilogue(const MatmulTask& task, const float* sums, Index stride, Index first_row, Index rows, Index panel) {
  using enum GatedActivation;
  const auto write = task.activation == kNone       ? epilogue_for<kNone>(task, panel)
                     : task.activation == kSilu     ? epilogue_for<kSilu>(task, panel)
                     : task.activation == kGeluTanh ? epilogue_for<kGeluTanh>(task, panel)
                                                    : epilogue_for<kClamped>(task, panel);
  write(task, sums, stride, first_row, rows, panel);
}

MatmulConfig matmul_config(Format format) {
  if (format >= kFirstSuperblockFormat) return {superblock_operand(format), kIntegerTileRows};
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
  if (task.format >= kFirstSuperblockFormat) return multiply_superblocks(task);
  if (matmul_config(task.format).operand == Operand::kInt16) return multiply_a16(task);
  (matmul_config(task.format).operand == Operand::kInt8 ? multiply_integers : multiply_floats)(task);
}

}  // namespace headrace::HEADRACE_ISA
