#include "runtime/kv_pool.h"

#include <cmath>
#include <cstring>

namespace headrace {
namespace {

// Zeroes a copied page's slots from `first` on, so that the copy carries no stale KV.
void clear_slots(Index first, HeadShape heads, Index element_bytes, PageScales& scales, std::uint8_t* data) {
  const Index size = heads.size;
  std::uint8_t* values = data + kPageTokens * size * element_bytes;
  for (Index slot = first; slot < kPageTokens; ++slot) {
    scales.keys[slot] = scales.values[slot] = 0;
    for (Index i = 0; i < size; ++i) {
      std::memset(data + ((i / 2 * kPageTokens + slot) * 2 + i % 2) * element_bytes, 0, element_bytes);
      if (!heads.latent) std::memset(values + ((slot / 2 * size + i) * 2 + slot % 2) * element_bytes, 0, element_bytes);
    }
  }
}

// Cleans the scales of a KV page that comes from outside the pool. Attention needs every value scale to be finite (see
// `PageScales`), so a value scale that is not finite becomes zero, and a NaN key scale marks the broken token instead.
void sanitize_scales(PageScales& scales) {
  for (Index slot = 0; slot < kPageTokens; ++slot) {
    if (std::isfinite(scales.values[slot])) continue;
    scales.keys[slot] = NAN;
    scales.values[slot] = 0;
  }
}

}  // namespace

KvPool::KvPool(Index layers, HeadShape heads, Index pages, bool int8, Index window)
    : layers_(layers),
      heads_(heads),
      pages_(pages),
      int8_(int8),
      window_(window),
      scales_(checked_size() * sizeof(PageScales)),
      data_(checked_size() * page_bytes() + kPadding * sizeof(float)),
      prefaulted_(ceil_div(pages, kSlabPages)) {}

KvPages KvPool::head_pages(Index layer, Index head) const {
  const Index first = (layer * heads_.kv + head) * kSlabPages;
  return {data_.as<std::byte>() + first * page_bytes(), scales_.as<PageScales>() + first, page_bytes(), int8_};
}

template <class Body>
void KvPool::for_each_head_page(std::span<const std::int32_t> pages, Index bytes, const Body& body) const {
  require(bytes == std::ssize(pages) * heads_.kv * head_bytes(),
          "the number of bytes does not match the number of pages");
  for (const Index page : pages) require_below(page, pages_, "page");
  Index byte_offset = 0;
  for (Index index = 0; index < std::ssize(pages); ++index) {
    const Index at = offset(pages[index]);
    for (Index head = 0; head < heads_.kv; ++head) {
      for (Index layer = 0; layer < layers_; ++layer, byte_offset += sizeof(PageScales) + page_bytes()) {
        const KvPages kv = head_pages(layer, head);
        body(index, kv.scales[at], kv.data + at * page_bytes(), byte_offset);
      }
    }
  }
}

void KvPool::read(std::span<const std::int32_t> pages, Index tokens, std::span<std::uint8_t> bytes) const {
  require(tokens >= 0 && ceil_div(tokens, kPageTokens) == std::ssize(pages), "the tokens do not end in the last page");
  for_each_head_page(pages, std::ssize(bytes),
                     [&](Index index, PageScales scales, const std::byte* data, Index byte_offset) {
                       std::uint8_t* copied = &bytes[byte_offset + sizeof scales];
                       std::memcpy(copied, data, page_bytes());
                       clear_slots(tokens - index * kPageTokens, heads_, int8_ ? 1 : 2, scales, copied);
                       std::memcpy(&bytes[byte_offset], &scales, sizeof scales);
                     });
}

void KvPool::write(std::span<const std::int32_t> pages, std::span<const std::uint8_t> bytes) const {
  for_each_head_page(pages, std::ssize(bytes), [&](Index, PageScales& scales, std::byte* data, Index byte_offset) {
    PageScales received;
    std::memcpy(&received, &bytes[byte_offset], sizeof received);
    sanitize_scales(received);
    scales = received;
    std::memcpy(data, &bytes[byte_offset + sizeof scales], page_bytes());
  });
}

void KvPool::prefault(std::span<const Query> tokens, ThreadPool& pool) const {
  if (layers_ == 0) return;
  const Index slab_bytes = slab_size() * page_bytes();
  std::vector<std::pair<Index, Index>> ranges;  // byte ranges, each within one huge page
  for (const Query& token : tokens) {
    const Index slab = token.pages[token.position / kPageTokens] / slab_size();
    if (prefaulted_[slab]) continue;
    prefaulted_[slab] = true;
    for (Index start = slab * slab_bytes, end = start + slab_bytes; start < end; start = ranges.back().second) {
      ranges.emplace_back(start, std::min(end, round_up(start + 1, kHugePage)));
    }
  }
  pool.run(std::ssize(ranges), [&](Index task, int) { data_.prefault(ranges[task].first, ranges[task].second); });
}

Index KvPool::checked_size() const {
  require(layers_ >= 0 && pages_ > 0 && window_ >= 0, "the KV pool needs at least one page");
  require(heads_.kv > 0 && heads_.query > 0 && heads_.query % heads_.kv == 0, "KV heads must divide query heads");
  require(heads_.size > 0 && heads_.size % 2 == 0, "the head size must be even");
  require(!heads_.latent || (heads_.kv == 1 && !int8_), "latent heads have one KV head, of 16 bits");
  require(heads_.latent >= 0 && heads_.latent < heads_.size && heads_.latent % 2 == 0,
          "the latent part of a head must be even, and smaller than the head");
  require(1.0 * layers_ * heads_.query * heads_.size * pages_ < 0x1p48, "the KV pool is too large");
  return ceil_div(pages_, kSlabPages) * slab_size();
}

}  // namespace headrace
