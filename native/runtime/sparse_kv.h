// The KV cache of a model with sparse attention.
#pragma once

#include <atomic>
#include <span>

#include "runtime/memory.h"

namespace headrace {

struct Indexer {
  Index heads, size, top_k;
};

// A pool laid out as [page][layer][slot of the page]. Slots are contiguous, as sparse attention reads single tokens.
class SlotPool {
 public:
  SlotPool(Index layers, Index pages, Index slot_bytes);

  Index layers() const { return layers_; }
  Index pages() const { return pages_; }
  Index slot_bytes() const { return slot_bytes_; }
  Index page_stride() const { return layers_ * kPageTokens * slot_bytes_; }

  std::byte* start(Index layer) const { return memory_.as<std::byte>() + layer * kPageTokens * slot_bytes_; }
  std::byte* at(Index layer, const Index* pages, Index slot) const {
    return start(layer) + pages[slot / kPageTokens] * page_stride() + slot % kPageTokens * slot_bytes_;
  }

 private:
  Index checked_bytes() const;

  Index layers_, pages_, slot_bytes_;
  Mapping memory_;
};

// A token's position, and the pages of its sequence.
struct SparseToken {
  Index position;
  const Index* pages;
  const Index* device_pages;  // null without a device pool
  bool buffered;              // whether the device pages hold an LRU cache of keys (see `SparseKv`)
};

// Holds each token's latent key and index key, in two pools that use the same page numbers.
//
// HiSparse adds a device pool. Steps then read latent keys only from the device pool, and `latent` is the host pool.
// During prefill, a prompt's latent keys are stored in its device pages, in order. They are then copied to the host
// pool, and the sequence's first `buffer` device slots, called its buffer, become an LRU cache of the keys in the host
// pool. From then on the sequence is called buffered.
class SparseKv {
 public:
  SparseKv(Index layers, HeadShape heads, Indexer indexer, Index group, Index pages, Index device_group,
           Index device_pages, Index buffer);

  const HeadShape heads;
  const Indexer indexer;
  // The page tables of cache group `group` address `latent` and `index`, and those of `device_group` address `device`.
  const Index group, device_group;
  const SlotPool latent, index, device;

  // Returns the slot for a new token's latent key. Call `write_back` after filling it.
  std::byte* slot_for_new_key(Index layer, const SparseToken& token) const;
  void write_back(Index layer, const SparseToken& token, const std::byte* slot) const;

  // Writes to `slots` the address of the latent key at each of `positions`, which must be ascending. For a buffered
  // sequence, any key that is missing from the buffer is first fetched from the host pool.
  void find_slots(Index layer, const SparseToken& token, std::span<const Index> positions,
                  const std::byte** slots) const;

  // Returns the number of keys that were fetched from the host pool, and resets that count.
  Index take_misses() const { return misses_.exchange(0); }

 private:
  // The LRU record of a device slot. Records never need clearing, because a sequence overwrites a slot's record when it
  // first reaches that slot.
  struct LruEntry {
    // The time of the slot's last use. It is 2 * p when the token at position p stores its own key here, and 2 * p + 1
    // when that token selects the key for attention.
    std::uint32_t last_used;
    std::uint32_t position;

    auto operator<=>(const LruEntry&) const = default;
  };

  LruEntry& lru_entry(Index layer, const SparseToken& token, Index slot) const;
  void fetch(Index layer, const SparseToken& token, std::span<const Index> positions, const std::byte** slots) const;

  const SlotPool lru_entries_;
  const Index buffer_;
  mutable std::atomic<Index> misses_ = 0;
};

}  // namespace headrace
