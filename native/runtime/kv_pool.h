#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace headrace {

// One cache group's keys and values, laid out as [slab][layer][KV head][page of the slab]. kernels/attention.h
// describes a page.
//
// A slab holds kSlabPages consecutive page numbers for all layers and heads. Slabs keep the pages in use close
// together, so memory is touched only as the pool fills. Within a slab, one head's pages are contiguous, so attention
// reads long runs.
class KvPool {
 public:
  static constexpr Index kSlabPages = 16;

  // `layers` may be 0. With a sliding `window`, a token attends to that many latest tokens, itself included.
  KvPool(Index layers, HeadShape heads, Index pages, bool int8, Index window);

  Index layers() const { return layers_; }
  HeadShape heads() const { return heads_; }
  Index pages() const { return pages_; }
  Index window() const { return window_; }

  // KV page number `page` of one layer and head is at index `offset(page)` of `head_pages(layer, head)`. In a pool with
  // no layers, `offset(page)` is simply `page`.
  KvPages head_pages(Index layer, Index head) const;
  Index offset(Index page) const { return page / kSlabPages * std::max(slab_size(), kSlabPages) + page % kSlabPages; }

  // Pages are serialized as [page][KV head][layer], each as scales and then data. core/kv_store.py has the contract.
  Index head_bytes() const { return layers_ * (sizeof(PageScales) + page_bytes()); }
  void read(std::span<const std::int32_t> pages, Index tokens, std::span<std::uint8_t> bytes) const;
  void write(std::span<const std::int32_t> pages, std::span<const std::uint8_t> bytes) const;

  // Makes the OS allocate the memory of any slab that these tokens are the first to use, with all threads sharing the
  // work. Otherwise the first KV write to each huge page would make one thread zero that page while the other threads
  // wait.
  void prefault(std::span<const Query> tokens, ThreadPool& pool) const;

 private:
  // Calls `body(index in pages, scales, data, offset in the bytes)` for each layer and head of each page.
  template <class Body>
  void for_each_head_page(std::span<const std::int32_t> pages, Index bytes, const Body& body) const;

  Index page_bytes() const { return (heads_.latent ? 1 : 2) * kPageTokens * heads_.size * (int8_ ? 1 : 2); }
  Index slab_size() const { return layers_ * heads_.kv * kSlabPages; }
  Index checked_size() const;

  Index layers_;
  HeadShape heads_;
  Index pages_;
  bool int8_;
  Index window_;
  Mapping scales_, data_;
  mutable std::vector<bool> prefaulted_;  // whether each slab has been faulted in
};

}  // namespace headrace
