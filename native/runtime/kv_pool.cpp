#include "runtime/kv_pool.h"

#include <cmath>
#include <cstring>

namespace headrace {
namespace {

void blank_slots(Index first, Heads heads, Index number_bytes, PageUnits& units, std::uint8_t* numbers) {
  const Index size = heads.size;
  std::uint8_t* values = numbers + kPageTokens * size * number_bytes;
  for (Index slot = first; slot < kPageTokens; ++slot) {
    units.keys[slot] = units.values[slot] = 0;
    for (Index i = 0; i < size; ++i) {
      std::memset(numbers + ((i / 2 * kPageTokens + slot) * 2 + i % 2) * number_bytes, 0, number_bytes);
      if (!heads.latent) std::memset(values + ((slot / 2 * size + i) * 2 + slot % 2) * number_bytes, 0, number_bytes);
    }
  }
}

// A page's next owner counts on its leftover values' units to be finite.
void keep_values_finite(PageUnits& units) {
  for (Index slot = 0; slot < kPageTokens; ++slot) {
    if (std::isfinite(units.values[slot])) continue;
    units.keys[slot] = NAN;
    units.values[slot] = 0;
  }
}

}  // namespace

KvPool::KvPool(Index layers, Heads heads, Index pages, bool int8, Index window)
    : layers_(layers),
      heads_(heads),
      pages_(pages),
      int8_(int8),
      window_(window),
      units_(checked_size() * sizeof(PageUnits)),
      numbers_(checked_size() * page_bytes() + kSlack * sizeof(float)),
      touched_(ceil_div(pages, kSlabPages)) {}

KvPages KvPool::of(Index layer, Index head) const {
  const Index first = (layer * heads_.kv + head) * kSlabPages;
  return {numbers_.as<std::byte>() + first * page_bytes(), units_.as<PageUnits>() + first, page_bytes(), int8_};
}

template <class Body>
void KvPool::for_each_part(std::span<const std::int32_t> pages, Index bytes, const Body& body) const {
  require(bytes == std::ssize(pages) * heads_.kv * head_bytes(), "the bytes are not those of the pages");
  for (const Index page : pages) require_below(page, pages_, "page");
  Index place = 0;
  for (Index index = 0; index < std::ssize(pages); ++index) {
    const Index at = offset(pages[index]);
    for (Index head = 0; head < heads_.kv; ++head) {
      for (Index layer = 0; layer < layers_; ++layer, place += sizeof(PageUnits) + page_bytes()) {
        const KvPages kv = of(layer, head);
        body(index, kv.units[at], kv.numbers + at * page_bytes(), place);
      }
    }
  }
}

void KvPool::read(std::span<const std::int32_t> pages, Index tokens, std::span<std::uint8_t> bytes) const {
  require(tokens >= 0 && ceil_div(tokens, kPageTokens) == std::ssize(pages), "the tokens do not end in the last page");
  for_each_part(pages, std::ssize(bytes), [&](Index index, PageUnits units, const std::byte* numbers, Index place) {
    std::uint8_t* copied = &bytes[place + sizeof units];
    std::memcpy(copied, numbers, page_bytes());
    blank_slots(tokens - index * kPageTokens, heads_, int8_ ? 1 : 2, units, copied);
    std::memcpy(&bytes[place], &units, sizeof units);
  });
}

void KvPool::write(std::span<const std::int32_t> pages, std::span<const std::uint8_t> bytes) const {
  for_each_part(pages, std::ssize(bytes), [&](Index, PageUnits& units, std::byte* numbers, Index place) {
    PageUnits given;
    std::memcpy(&given, &bytes[place], sizeof given);
    keep_values_finite(given);
    units = given;
    std::memcpy(numbers, &bytes[place + sizeof units], page_bytes());
  });
}

void KvPool::touch(std::span<const Query> tokens, ThreadPool& pool) const {
  if (layers_ == 0) return;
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
