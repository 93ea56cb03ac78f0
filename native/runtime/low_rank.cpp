#include "runtime/low_rank.h"

#include "runtime/products.h"

namespace headrace {
namespace {

constexpr Index kGroupsPerThread = 2;

// Rows that have one adapter and fit one tile, as a stretch of the rows in order of their slots.
struct Group {
  const Adapter* adapter;
  Index first, count;
};

// The rows of `source` times `band`. They are converted only if `source` does not yet hold them in that form.
void multiply(const Kernels& kernels, PrepareTask& source, const Band& band, Index column, Rows output) {
  const Operand operand = kernels.arithmetic(band.format()).operand;
  if (source.width != band.inputs() || source.operand != operand) {
    source.width = band.inputs();
    source.operand = operand;
    kernels.prepare(source);
  }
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

  // A task takes all of a group's parts, which share their input, unless threads would then be left without work.
  const Index parts = std::ssize(weight.bands()), threads = space.device->pool.threads();
  const Index cuts = std::ssize(groups) < kGroupsPerThread * threads ? parts : 1;
  const Index narrow_stride = padded_stride(highest_rank(groups));
  const Index per_thread = tile_rows * (2 * narrow_stride + padded_stride(weight.inputs()));
  float* const scratch = space.low_rank.reserve<float>(threads * per_thread);
  space.device->pool.run(std::ssize(groups) * cuts, [&](Index task, int thread) {
    const auto [adapter, first, count] = groups[task / cuts];
    const Rows output{sums + first * stride, stride}, narrow{scratch + thread * per_thread, narrow_stride};
    const auto room = [&](Index n) {
      return reinterpret_cast<std::byte*>(narrow.data + n * tile_rows * narrow_stride);
    };
    PrepareTask wide{{}, count, 0, Operand::kFloats, room(2)};
    for (Index i = 0; i < count; ++i) wide.rows[i] = input.data + order[first + i] * input.stride;
    for (Index part = 0, column = 0; part < parts; column += weight.bands()[part++]->outputs()) {
      if (part % cuts != task % cuts) continue;
      const std::optional<LowRank>& pair = (*adapter)[part];
      if (!pair) {
        for (Index i = 0; i < count; ++i)
          std::fill_n(output.data + i * stride + column, weight.bands()[part]->outputs(), 0);
        continue;
      }
      multiply(kernels, wide, *pair->down, 0, narrow);
      PrepareTask thin{{}, count, 0, Operand::kFloats, room(1)};
      for (Index i = 0; i < count; ++i) thin.rows[i] = narrow.data + i * narrow_stride;
      multiply(kernels, thin, *pair->up, column, output);
    }
  });
  return addends;
}

}  // namespace headrace
