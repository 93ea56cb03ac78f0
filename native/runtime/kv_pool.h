#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace headrace {

// Pages of keys and values, as [slab][layer][KV head][page of the slab]. kernels/attention.h describes a page.
//
// Slabs keep the pages in use close together, so memory is touched only as the pool fills. Within a slab, one head's
// pages follow each other, so attention reads long runs.
class KvPool {
 public:
  static constexpr Index kSlabPages = 16;

  // There may be no layers. With a window, a token sees that many of the last ones, its own included.
  KvPool(Index layers, Heads heads, Index pages, bool int8, Index window);

  Index layers() const { return layers_; }
  Heads heads() const { return heads_; }
  Index pages() const { return pages_; }
  Index window() const { return window_; }

  // A page of one layer and head is number `offset(page)` of `of(layer, head)`. Without layers, that is `page`.
  KvPages of(Index layer, Index head) const;
  Index offset(Index page) const { return page / kSlabPages * std::max(slab_size(), kSlabPages) + page % kSlabPages; }

  // Pages travel as [page][KV head][layer], each the units and then the numbers. core/kv_store.py has the contract.
  Index head_bytes() const { return layers_ * (sizeof(PageUnits) + page_bytes()); }
  void read(std::span<const std::int32_t> pages, Index tokens, std::span<std::uint8_t> bytes) const;
  void write(std::span<const std::int32_t> pages, std::span<const std::uint8_t> bytes) const;

  // Has the system back the slabs that these tokens are the first to use. Left to the stores, one thread would clear
  // each huge page while the others wait for it.
  void touch(std::span<const Query> tokens, ThreadPool& pool) const;

 private:
  // Calls `body(index in pages, units, numbers, place in the bytes)` for each layer and head of each page.
  template <class Body>
  void for_each_part(std::span<const std::int32_t> pages, Index bytes, const Body& body) const;

  Index page_bytes() const { return (heads_.latent ? 1 : 2) * kPageTokens * heads_.size * (int8_ ? 1 : 2); }
  Index slab_size() const { return layers_ * heads_.kv * kSlabPages; }
  Index checked_size() const;

  Index layers_;
  Heads heads_;
  Index pages_;
  bool int8_;
  Index window_;
  Mapping units_, numbers_;
  mutable std::vector<bool> touched_;  // for each slab
};

}  // namespace headrace
