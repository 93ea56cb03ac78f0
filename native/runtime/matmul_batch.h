// Builds matmul tasks for the kernels, and distributes them over the threads. kernels/matmul.h defines tile, panel and
// strip.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

inline Index operand_bytes(Operand operand, Index width) {
  return ceil_div(width, kBlockDepth) * kOperandBytes[static_cast<int>(operand)];
}

// Returns the number of panels in the first strip: all of a gate weight's, or half of any other weight's.
inline Index strip_panels(const PackedWeight& weight, bool gate) {
  return gate ? weight.panel_count() : ceil_div(weight.panel_count(), 2);
}

// Describes all of `input` times `weight`, written from output column `column`. With `up`, `weight` is the gate.
inline MatmulTask matmul_task(const Kernels& kernels, Tiles input, const PackedWeight& weight, Index column,
                              Rows output, const PackedWeight* up = nullptr) {
  const Index panels = strip_panels(weight, up), end = column + weight.outputs();
  const Index middle = std::min(end, column + panels * kernels.lanes);
  const Strip second = up ? Strip{up->panel(0), end, end + up->outputs()} : Strip{weight.panel(panels), middle, end};
  return {
      .input = input,
      .first_tile = 0,
      .end_tile = input.tiles,
      .format = weight.format(),
      .superblocks = weight.superblocks(),
      .panel_bytes = weight.panel_bytes(),
      .strips = {{weight.panel(0), column, middle}, second},
      .first_panel = 0,
      .end_panel = panels,
      .pass = MatmulPass::kOnly,
      .activation = GatedActivation::kNone,
      .bias = nullptr,
      .lora_terms = nullptr,
      .residual = {},
      .output = output,
  };
}

// The weights that one pass over a matrix multiplies. Each part is a matmul. With `up`, the only part is its gate.
struct PassWeights {
  std::span<const PackedWeightRef> parts;
  const PackedWeight* up = nullptr;
};

inline PassWeights weights_of_pass(const Matrix& matrix, MatmulPass pass) {
  const std::span parts(matrix.parts());
  if (!matrix.gated()) return {parts};
  if (pass == MatmulPass::kOnly) return {parts.first(1), parts[1].get()};
  return {parts.subspan(pass == MatmulPass::kUp, 1)};
}

// Converts the activations of several matmuls, such as those of MoE experts, to the kernels' format. Matmul `i` has the
// rows from `bounds[i]` to `bounds[i + 1]`, and gets its own `Tiles`. The tiles live in the workspace's scratch memory,
// so they are valid only until activations are next converted.
std::vector<Tiles> prepare_groups(const Workspace& workspace, MatmulConfig config, std::span<const float* const> rows,
                                  std::span<const Index> bounds, Index width);

// Runs `count` matmuls in one parallel loop.
class MatmulBatch {
 public:
  MatmulBatch(const Workspace& workspace, Index count) : workspace_(workspace), count_(count) {
    entries_.reserve(count);
  }

  void add(const MatmulTask& matmul);
  void run() const;

 private:
  // One matmul, divided into tasks. Its tiles are divided evenly into `blocks` ranges, and each task multiplies one
  // such range by `panels_per_task` panels.
  struct Entry {
    MatmulTask matmul;
    Index blocks, panels_per_task, first_task;
  };

  const Workspace& workspace_;
  Index count_, tasks_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace headrace
