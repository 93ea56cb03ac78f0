#include "runtime/low_rank.h"

#include "runtime/products.h"

namespace headrace {
namespace {

// Rows that have one adapter and fit one tile, as a stretch of the rows in order of their slots.
struct Group {
  const Adapter* adapter;
  Index first, count;
};

// The rows of `source` times `band`.
void multiply(const Kernels& kernels, PrepareTask source, const Band& band, Index column, Rows output) {
  source.width = band.inputs();
  source.operand = kernels.arithmetic(band.format()).operand;
  kernels.prepare(source);
  kernels.matmul(product(kernels, {source.output, source.count, 1, 0}, band, column, output));
}

Index highest_rank(std::span<const Group> groups) {
  Index rank = 0;
  for (const Group& group : groups) {
    for (const auto& pair : *group.adapter) rank = std::max(rank, pair ? pair->up->inputs() : 0);
  }
  return rank;
}

}  // namespace

std::vector<const float*> low_rank_addends(const Workspace& space, const Matrix& weight, Rows input,
                                           std::span<const Index> slots) {
  const Kernels& kernels = space.device->kernels;
  std::vector<Index> order;
  for (Index row = 0; row < std::ssize(slots); ++row) {
    if (weight.adapter(slots[row])) order.push_back(row);
  }
  if (order.empty()) return {};
  std::ranges::stable_sort(order, {}, [&](Index row) { return slots[row]; });

  const Index tile_rows = kernels.arithmetic(Format::kFloat16).tile_rows, stride = padded_stride(weight.columns());
  float* const sums = space.addends.reserve<float>(std::ssize(order) * stride);
  std::vector<const float*> addends(slots.size());
  std::vector<Group> groups;
  for (Index at = 0; at < std::ssize(order); ++at) {
    const Adapter* adapter = weight.adapter(slots[order[at]]);
    if (groups.empty() || groups.back().adapter != adapter || groups.back().count == tile_rows) {
      groups.push_back({adapter, at, 0});
    }
    ++groups.back().count;
    addends[order[at]] = sums + at * stride;
  }

  const Index rank = highest_rank(groups), narrow_stride = padded_stride(rank), parts = std::ssize(weight.bands());
  const Index per_thread = tile_rows * (narrow_stride + padded_stride(std::max(rank, weight.inputs())));
  float* const scratch = space.low_rank.reserve<float>(space.device->pool.threads() * per_thread);
  space.device->pool.run(std::ssize(groups) * parts, [&](Index task, int thread) {
    const auto [adapter, first, count] = groups[task / parts];
    const Index part = task % parts;
    Index column = 0;
    for (Index before = 0; before < part; ++before) column += weight.bands()[before]->outputs();
    const Rows output{sums + first * stride, stride}, narrow{scratch + thread * per_thread, narrow_stride};
    const std::optional<LowRank>& pair = (*adapter)[part];
    if (!pair) {
      for (Index i = 0; i < count; ++i)
        std::fill_n(output.data + i * stride + column, weight.bands()[part]->outputs(), 0);
      return;
    }
    PrepareTask source{
        {}, count, 0, Operand::kFloats, reinterpret_cast<std::byte*>(narrow.data + tile_rows * narrow_stride)};
    for (Index i = 0; i < count; ++i) source.rows[i] = input.data + order[first + i] * input.stride;
    multiply(kernels, source, *pair->down, 0, narrow);
    for (Index i = 0; i < count; ++i) source.rows[i] = narrow.data + i * narrow_stride;
    multiply(kernels, source, *pair->up, column, output);
  });
  return addends;
}

}  // namespace headrace
