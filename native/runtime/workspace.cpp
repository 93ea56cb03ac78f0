#include "runtime/workspace.h"

#include <array>
#include <bit>

#include "runtime/attention.h"

namespace headrace {
namespace {

auto shape(HeadShape heads) { return std::bit_cast<std::array<Index, 4>>(heads); }

Index largest_attention_scratch(const std::vector<KvPool>& pools) {
  require(!pools.empty(), "a workspace needs a KV pool");
  Index floats = 0;
  for (const KvPool& pool : pools) floats = std::max(floats, attention_scratch(pool.heads()));
  return floats;
}

bool pools_match(const std::vector<KvPool>& pools, const SparseKv& kv) {
  const auto matches = [&](Index group, const SlotPool& slots) {
    require_below(group, std::ssize(pools), "cache group");
    const KvPool& pool = pools[group];
    return !pool.layers() && pool.pages() == slots.pages() && shape(pool.heads()) == shape(kv.heads);
  };
  return matches(kv.group, kv.latent) && (!kv.device.pages() || matches(kv.device_group, kv.device));
}

}  // namespace

Workspace::Workspace(std::shared_ptr<Device> device, std::vector<KvPool> pools, Index max_tokens,
                     std::shared_ptr<const SparseKv> sparse, std::shared_ptr<const StatePool> recurrent)
    : device(device),
      pools(pools),
      sparse(sparse),
      recurrent(recurrent),
      max_tokens(max_tokens),
      scratch(device->pool.threads(), largest_attention_scratch(pools), RowKind::kTokens) {
  require(!sparse || pools_match(pools, *sparse), "the pools do not match the sparse KV");
  if (!recurrent) return;
  const Index group = recurrent->cache_group();
  require(group > 0 && group < std::ssize(pools) && !pools[group].layers() && !sparse,
          "a recurrent cache group cannot be the primary one, hold KV, or be combined with sparse attention");
}

void require_shape(const Workspace& workspace, const Buffer& buffer, RowKind row_kind, Index width) {
  require(buffer.width() == width, "an activation's width does not match the operation");
  require(buffer.row_kind() == row_kind, "an operation mixes token rows with logits rows");
  require(buffer.capacity() >= workspace.max_tokens, "a buffer has too few rows");
}

void require_size(const VectorRef& vector, Index size) {
  require(!vector || vector->size() == size, "a vector's size does not match the operation");
}

void require_packed(const Workspace& workspace, const Matrix& matrix, bool gated) {
  for (const PackedWeightRef& part : matrix.parts()) {
    require(part->packed_for(workspace.device->kernels), "the matrix was packed for another instruction set");
  }
  require(matrix.gated() == gated, "a gated matrix needs an activation, and an ungated matrix takes none");
}

Index task_size(const Workspace& workspace, Index work, Index min_size, Index max_size) {
  // Each thread gets at least this many tasks if there is enough work, so that work stealing can even out the load.
  constexpr Index kTasksPerThread = 4;
  const Index even_share = work / (kTasksPerThread * workspace.device->pool.threads());
  return static_cast<Index>(std::bit_floor<std::size_t>(std::max(min_size, std::min(even_share, max_size))));
}

}  // namespace headrace
