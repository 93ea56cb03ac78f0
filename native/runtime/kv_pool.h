#pragma once

#include "runtime/memory.h"

namespace headrace {

// Keys and values in float16, as [slab][layer][KV head][page of the slab][keys, values].
//
// Slabs keep the pages in use close together, so memory is touched only as the pool fills. Within a slab, one head's
// pages follow each other, so attention reads long runs.
class KvPool {
 public:
  KvPool(Index layers, Heads heads, Index pages, bool int8);

  Index layers() const { return layers_; }
  Heads heads() const { return heads_; }
  Index pages() const { return pages_; }

  // A page of one layer and head starts at `base(layer, head) + offset(page)`.
  Half* base(Index layer, Index head) const { return memory_.as<Half>() + (layer * heads_.kv + head) * head_stride(); }
  Index offset(Index page) const { return page / kSlabPages * slab_size() + page % kSlabPages * page_size(); }
  Index head_stride() const { return kSlabPages * page_size(); }

 private:
  static constexpr Index kSlabPages = 16;

  Index page_size() const { return 2 * kPageTokens * heads_.size; }
  Index slab_size() const { return layers_ * heads_.kv * head_stride(); }
  Index checked_bytes() const;

  Index layers_;
  Heads heads_;
  Index pages_;
  Mapping memory_;
};

}  // namespace headrace
