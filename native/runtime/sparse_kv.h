// The KV of a model with an indexer.
#pragma once

#include <atomic>
#include <span>

#include "runtime/memory.h"

namespace headrace {

struct Indexer {
  Index heads, size, chosen;
};

// Bytes for each token and layer, as [page][layer][slot of the page]. Choosing single tokens wants each in one piece.
class Slots {
 public:
  Slots(Index layers, Index pages, Index slot_bytes);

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

// Where a token's text is.
struct SparseToken {
  Index position;
  const Index* pages;
  const Index* device_pages;  // null without a device pool
  bool buffered;              // those hold its buffer, and not its text
};

// Latent keys and index keys, under the same page numbers.
//
// With a device pool, steps read latent keys only there, and `latent` is the host pool. A prompt lies in its device
// pages in order. Once it has been copied to the host pool, the first `buffer` slots serve as a cache of that copy.
class SparseKv {
 public:
  SparseKv(Index layers, Heads heads, Indexer indexer, Index pages, Index device_pages, Index buffer);

  const Heads heads;
  const Indexer indexer;
  const Slots latent, index, device;

  // The slot for a new token's latent key. `write_back` follows once it is filled.
  std::byte* place(Index layer, const SparseToken& token) const;
  void write_back(Index layer, const SparseToken& token, const std::byte* slot) const;

  // Gives the slot of each position, after fetching those that a buffer lacks. The positions rise.
  void find(Index layer, const SparseToken& token, std::span<const Index> positions, const std::byte** slots) const;

  // How many keys have been fetched since the last call.
  Index take_misses() const { return misses_.exchange(0); }

 private:
  // Of a device slot. Every slot that a text has reached was last written for that text, so none is ever cleared.
  struct Tenant {
    std::uint32_t used;  // twice the position of the latest token to store it, and one more for choosing it
    std::uint32_t position;

    auto operator<=>(const Tenant&) const = default;
  };

  Tenant& tenant(Index layer, const SparseToken& token, Index slot) const;
  void fetch(Index layer, const SparseToken& token, std::span<const Index> positions, const std::byte** slots) const;

  const Slots tenants_;
  const Index buffer_;
  mutable std::atomic<Index> misses_ = 0;
};

}  // namespace headrace
