#include "runtime/workspace.h"

#include <array>
#include <bit>

#include "runtime/attention.h"

namespace headrace {
namespace {

auto shape(Heads heads) { return std::bit_cast<std::array<Index, 4>>(heads); }

Heads common_heads(const std::vector<KvPool>& pools) {
  require(!pools.empty(), "a workspace needs a KV pool");
  const Heads heads = pools[0].heads();
  for (const KvPool& pool : pools)
    require(shape(pool.heads()) == shape(heads), "the KV pools must have the same heads");
  return heads;
}

bool numbers_pages_of(const std::vector<KvPool>& pools, const SparseKv& kv) {
  const auto numbers = [](const KvPool& pool, const Slots& slots) {
    return !pool.layers() && pool.pages() == slots.pages();
  };
  return shape(pools[0].heads()) == shape(kv.heads) && numbers(pools[0], kv.latent) &&
         (!kv.device.pages() || (pools.size() == 2 && numbers(pools[1], kv.device)));
}

}  // namespace

Workspace::Workspace(std::shared_ptr<Device> device, std::vector<KvPool> pools, Index token_limit,
                     std::shared_ptr<const SparseKv> sparse)
    : device(device),
      pools(pools),
      sparse(sparse),
      token_limit(token_limit),
      scratch(device->pool.threads(), attention_scratch(common_heads(pools)), Extent::kTokens) {
  require(!sparse || numbers_pages_of(pools, *sparse), "the pools do not match the sparse KV");
}

void require_shape(const Workspace& space, const Buffer& buffer, Extent extent, Index width) {
  require(buffer.width() == width, "an activation's width does not match the operation");
  require(buffer.extent() == extent, "an operation mixes token rows with readout rows");
  require(buffer.capacity() >= space.token_limit, "a buffer has too few rows");
}

void require_size(const VectorRef& vector, Index size) {
  require(!vector || vector->size() == size, "a vector's size does not match the operation");
}

void require_packed(const Workspace& space, const Matrix& matrix, bool gated) {
  for (const BandRef& band : matrix.bands()) {
    require(band->packed_for(space.device->kernels), "the matrix was packed for another instruction set");
  }
  require(matrix.gated() == gated, "a gated matrix needs an activation, and no other takes one");
}

Index task_size(const Workspace& space, Index work, Index least, Index most) {
  constexpr Index kTasksPerThread = 4;  // at least, where the work allows: spare tasks even out the threads
  const Index even_share = work / (kTasksPerThread * space.device->pool.threads());
  return static_cast<Index>(std::bit_floor<std::size_t>(std::max(least, std::min(even_share, most))));
}

}  // namespace headrace
