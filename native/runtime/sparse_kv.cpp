#include "runtime/sparse_kv.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace headrace {
namespace {

Index slot_bytes_for(Index size) {
  require(size > 0 && size % 2 == 0 && size < 1 << 20, "a key's size must be even, and in range");
  return sizeof(SlotScales) + size * sizeof(std::int16_t);
}

}  // namespace

SlotPool::SlotPool(Index layers, Index pages, Index slot_bytes)
    : layers_(layers), pages_(pages), slot_bytes_(slot_bytes), memory_(checked_bytes()) {}

Index SlotPool::checked_bytes() const {
  require(layers_ > 0 && pages_ >= 0 && 1.0 * layers_ * pages_ * slot_bytes_ < 0x1p48, "a pool's size is out of range");
  return pages_ * page_stride();
}

SparseKv::SparseKv(Index layers, HeadShape heads, Indexer indexer, Index group, Index pages, Index device_group,
                   Index device_pages, Index buffer)
    : heads(heads),
      indexer(indexer),
      group(group),
      device_group(device_group),
      latent(layers, pages, slot_bytes_for(heads.size)),
      index(layers, pages, slot_bytes_for(indexer.size)),
      device(layers, device_pages, latent.slot_bytes()),
      lru_entries_(layers, device_pages, sizeof(LruEntry)),
      buffer_(buffer) {
  require(heads.latent > 0 && indexer.heads > 0 && indexer.top_k > 0,
          "an indexer needs latent heads, index heads and a positive top_k");
  require(!device_pages || buffer >= indexer.top_k, "a buffer must hold all the keys that a token selects");
}

std::byte* SparseKv::slot_for_new_key(Index layer, const SparseToken& token) const {
  if (!token.device_pages) return latent.at(layer, token.pages, token.position);
  Index slot = token.position;
  if (token.buffered && slot >= buffer_) {
    slot = 0;
    for (Index other = 1; other < buffer_; ++other) {
      if (lru_entry(layer, token, other) < lru_entry(layer, token, slot)) slot = other;
    }
  }
  const auto position = static_cast<std::uint32_t>(token.position);
  lru_entry(layer, token, slot) = {2 * position, position};
  return device.at(layer, token.device_pages, slot);
}

void SparseKv::write_back(Index layer, const SparseToken& token, const std::byte* slot) const {
  if (token.buffered) std::memcpy(latent.at(layer, token.pages, token.position), slot, latent.slot_bytes());
}

void SparseKv::find_slots(Index layer, const SparseToken& token, std::span<const Index> positions,
                          const std::byte** slots) const {
  if (token.buffered) return fetch(layer, token, positions, slots);
  std::ranges::transform(positions, slots, [&](Index position) {
    return token.device_pages ? device.at(layer, token.device_pages, position)
                              : latent.at(layer, token.pages, position);
  });
}

SparseKv::LruEntry& SparseKv::lru_entry(Index layer, const SparseToken& token, Index slot) const {
  return *reinterpret_cast<LruEntry*>(lru_entries_.at(layer, token.device_pages, slot));
}

// Finds a buffered token's selected keys in two passes. The first pass records the keys that the buffer already holds.
// The second copies the others from the host pool into the least recently used of the remaining slots.
void SparseKv::fetch(Index layer, const SparseToken& token, std::span<const Index> positions,
                     const std::byte** slots) const {
  const auto now = static_cast<std::uint32_t>(2 * token.position + 1);
  Index misses = std::ssize(positions);
  std::fill_n(slots, misses, nullptr);
  std::vector<std::pair<LruEntry, Index>> evictable;
  for (Index slot = 0; slot < std::min(buffer_, token.position + 1); ++slot) {
    LruEntry& entry = lru_entry(layer, token, slot);
    const Index at = std::ranges::lower_bound(positions, Index{entry.position}) - positions.begin();
    if (at < std::ssize(positions) && positions[at] == entry.position && !slots[at]) {
      entry.last_used = now;
      slots[at] = device.at(layer, token.device_pages, slot);
      --misses;
    } else {
      evictable.emplace_back(entry, slot);
    }
  }
  std::ranges::nth_element(evictable, evictable.begin() + misses);
  for (Index at = 0, evicted = 0; evicted < misses; ++at) {
    if (slots[at]) continue;
    const Index slot = evictable[evicted++].second;
    std::byte* fetched = device.at(layer, token.device_pages, slot);
    std::memcpy(fetched, latent.at(layer, token.pages, positions[at]), latent.slot_bytes());
    lru_entry(layer, token, slot) = {now, static_cast<std::uint32_t>(positions[at])};
    slots[at] = fetched;
  }
  misses_ += misses;
}

}  // namespace headrace
