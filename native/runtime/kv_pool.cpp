#include "runtime/kv_pool.h"

namespace headrace {

KvPool::KvPool(Index layers, Heads heads, Index pages, bool int8)
    : layers_(layers),
      heads_(heads),
      pages_(pages),
      int8_(int8),
      units_(checked_size() * sizeof(PageUnits)),
      numbers_(checked_size() * page_bytes() + kSlack * sizeof(float)),
      touched_(ceil_div(pages, kSlabPages)) {}

KvPages KvPool::of(Index layer, Index head) const {
  const Index first = (layer * heads_.kv + head) * kSlabPages;
  return {numbers_.as<std::byte>() + first * page_bytes(), units_.as<PageUnits>() + first, page_bytes(), int8_};
}

void KvPool::touch(std::span<const Query> tokens, ThreadPool& pool) const {
  const Index slab_bytes = slab_size() * page_bytes();
  std::vector<std::pair<Index, Index>> stretches;  // each within a huge page
  for (const Query& token : tokens) {
    const Index slab = token.pages[token.position / kPageTokens] / slab_size();
    if (touched_[slab]) continue;
    touched_[slab] = true;
    for (Index start = slab * slab_bytes, end = start + slab_bytes; start < end; start = stretches.back().second) {
      stretches.emplace_back(start, std::min(end, round_up(start + 1, kHugePage)));
    }
  }
  pool.run(std::ssize(stretches),
           [&](Index task, int) { numbers_.touch(stretches[task].first, stretches[task].second); });
}

Index KvPool::checked_size() const {
  require(layers_ > 0 && pages_ > 0, "the KV pool needs at least one layer and one page");
  require(heads_.kv > 0 && heads_.query > 0 && heads_.query % heads_.kv == 0, "KV heads must divide query heads");
  require(heads_.size > 0 && heads_.size % 2 == 0, "the head size must be even");
  require(1.0 * layers_ * heads_.query * heads_.size * pages_ < 0x1p48, "the KV pool is too large");
  return ceil_div(pages_, kSlabPages) * slab_size();
}

}  // namespace headrace
