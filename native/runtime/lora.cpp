#include "runtime/lora.h"

#include "runtime/matmul_batch.h"

namespace headrace {
namespace {

constexpr Index kBlocksPerThread = 2;

// Rows that use one adapter and fit in one tile, as a range of the rows sorted by LoRA slot.
struct RowBlock {
  const LoraAdapter* adapter;
  Index first, count;
};

// Multiplies the rows of `source` by `weight`. The rows are converted only if `source` does not yet hold them in the
// right format.
void multiply(const Kernels& kernels, PrepareTask& source, const PackedWeight& weight, Index column, Rows output) {
  const Operand operand = kernels.matmul_config(weight.format()).operand;
  if (source.width != weight.inputs() || source.operand != operand) {
    source.width = weight.inputs();
    source.operand = operand;
    kernels.prepare(source);
  }
  kernels.matmul(matmul_task(kernels, {source.output, source.count, 1, 0}, weight, column, output));
}

Index max_rank(std::span<const RowBlock> blocks) {
  Index rank = 0;
  for (const RowBlock& block : blocks) {
    for (const auto& pair : *block.adapter) rank = std::max(rank, pair ? pair->lora_b->inputs() : 0);
  }
  return rank;
}

}  // namespace

// Sorts the rows by LoRA slot, and cuts them into blocks that share an adapter. A task then multiplies one block by
// lora_A and the result by lora_B, for each part of the matrix.
std::vector<const float*> lora_terms(const Workspace& workspace, const Matrix& weight, Rows input,
                                     std::span<const Index> slots) {
  const Kernels& kernels = workspace.device->kernels;
  std::vector<Index> order;
  for (Index row = 0; row < std::ssize(slots); ++row) {
    if (weight.adapter(slots[row])) order.push_back(row);
  }
  if (order.empty()) return {};
  std::ranges::stable_sort(order, {}, [&](Index row) { return slots[row]; });

  const Index tile_rows = kernels.matmul_config(Format::kFloat16).tile_rows, stride = padded_stride(weight.columns());
  float* const sums = workspace.intermediates.reserve<float>(std::ssize(order) * stride);
  std::vector<const float*> terms(slots.size());
  std::vector<RowBlock> blocks;
  for (Index at = 0; at < std::ssize(order); ++at) {
    const LoraAdapter* adapter = weight.adapter(slots[order[at]]);
    if (blocks.empty() || blocks.back().adapter != adapter || blocks.back().count == tile_rows) {
      blocks.push_back({adapter, at, 0});
    }
    ++blocks.back().count;
    terms[order[at]] = sums + at * stride;
  }

  // One task computes all parts for a block, since they share their input, unless that would leave threads idle.
  const Index num_parts = std::ssize(weight.parts()), threads = workspace.device->pool.threads();
  const Index tasks_per_block = std::ssize(blocks) < kBlocksPerThread * threads ? num_parts : 1;
  const Index hidden_stride = padded_stride(max_rank(blocks));
  const Index per_thread = tile_rows * (2 * hidden_stride + padded_stride(weight.inputs()));
  float* const scratch = workspace.lora.reserve<float>(threads * per_thread);
  workspace.device->pool.run(std::ssize(blocks) * tasks_per_block, [&](Index task, int thread) {
    const auto [adapter, first, count] = blocks[task / tasks_per_block];
    const Rows output{sums + first * stride, stride}, hidden{scratch + thread * per_thread, hidden_stride};
    const auto operand_scratch = [&](Index n) {
      return reinterpret_cast<std::byte*>(hidden.data + n * tile_rows * hidden_stride);
    };
    PrepareTask a_input{{}, count, 0, Operand::kFloat32, operand_scratch(2)};
    for (Index i = 0; i < count; ++i) a_input.rows[i] = input.data + order[first + i] * input.stride;
    for (Index part = 0, column = 0; part < num_parts; column += weight.parts()[part++]->outputs()) {
      if (part % tasks_per_block != task % tasks_per_block) continue;
      const std::optional<LoraPair>& pair = (*adapter)[part];
      if (!pair) {
        for (Index i = 0; i < count; ++i)
          std::fill_n(output.data + i * stride + column, weight.parts()[part]->outputs(), 0);
        continue;
      }
      multiply(kernels, a_input, *pair->lora_a, 0, hidden);
      PrepareTask b_input{{}, count, 0, Operand::kFloat32, operand_scratch(1)};
      for (Index i = 0; i < count; ++i) b_input.rows[i] = hidden.data + i * hidden_stride;
      multiply(kernels, b_input, *pair->lora_b, column, output);
    }
  });
  return terms;
}

}  // namespace headrace
