// Applies RoPE to a token's queries and keys, and stores its keys and values in the KV cache.
#include "kernels/entry_points.h"
#include "kernels/int16.h"

namespace headrace::HEADRACE_ISA {
namespace {

// Applies RoPE in the NeoX layout, which pairs element i with element i + pairs. Any later elements are copied.
void rotate(const RopeTask& task, const float* head, Index size, float* output) {
  const Index pairs = task.pairs;
  for (Index i = 0; i < pairs; i += kLanes) {
    const Floats cos = load(task.cos_sin + i), sin = load(task.cos_sin + pairs + i);
    const Floats x = load(head + i), y = load(head + pairs + i);
    store_first(pairs - i, output + i, x * cos - y * sin);
    store_first(pairs - i, output + pairs + i, y * cos + x * sin);
  }
  for (Index i = 2 * pairs; i < size; i += kLanes) store_first(size - i, output + i, load(head + i));
}

// A few outlier channels of a key would use up the range of int8, so a Hadamard transform spreads them over the head.
// The transform is orthogonal, so applying it to the queries too leaves the scores unchanged.
void hadamard_transform(float* __restrict head, Index size, float* __restrict temp) {
  constexpr float kRootHalf = 0.70710678f;
  const Index pairs = size / 2;
  for (Index rest = size; rest % 2 == 0; rest /= 2) {
    for (Index i = 0; i < pairs; ++i) {
      temp[i] = (head[2 * i] + head[2 * i + 1]) * kRootHalf;
      temp[pairs + i] = (head[2 * i] - head[2 * i + 1]) * kRootHalf;
    }
    __builtin_memcpy(head, temp, size * sizeof(float));
  }
}

// Prefetches the cache lines to which a token's scales and value will be written. They are seldom in the CPU's caches.
HEADRACE_INLINE void prefetch_slot(const RopeTask& task, Index page) {
  prefetch(reinterpret_cast<std::uintptr_t>(task.kv.scales[page].keys));
  prefetch(reinterpret_cast<std::uintptr_t>(task.kv.scales[page].values));
  const Index pair_bytes = task.kv.page_bytes / kPageTokens;
  const std::byte* pair = task.kv.data + page * task.kv.page_bytes + (kPageTokens + task.slot) / 2 * pair_bytes;
  for (Index i = 0; i < pair_bytes; i += kCacheLine) prefetch(reinterpret_cast<std::uintptr_t>(pair + i));
}

template <class Element>
constexpr float kMax = (1 << (8 * sizeof(Element) - 1)) - 1;

template <class Element>
Element* page_elements(const RopeTask& task, Index page) {
  return reinterpret_cast<Element*>(task.kv.data + page * task.kv.page_bytes);
}

// Stores `size` elements of a key from `first` on, and returns their scale. Other threads write the page's other slots,
// so this function, `store_scales` and `store_head` write only their own slot's bytes.
template <class Element>
float store_key(const RopeTask& task, Index page, const float* key, Index first, Index size, std::int16_t* rounded) {
  Element* keys = page_elements<Element>(task, page) + first * kPageTokens + 2 * task.slot;
  const float scale = int16::quantize(key + first, size, kMax<Element>, rounded);
  for (Index i = 0; i < size; i += 2) {
    const Element pair[] = {static_cast<Element>(rounded[i]), static_cast<Element>(rounded[i + 1])};
    __builtin_memcpy(keys + i * kPageTokens, pair, sizeof pair);
  }
  return scale;
}

// Returns the scales to store. A non-finite key or value is marked by a NaN key scale, as `PageScales` requires.
SlotScales checked_scales(float key_scale, float value_scale) {
  return key_scale + value_scale < kInfinity ? SlotScales{key_scale, value_scale} : SlotScales{__builtin_nanf(""), 0};
}

void store_scales(const RopeTask& task, Index page, float key_scale, float value_scale) {
  const auto [key, value] = checked_scales(key_scale, value_scale);
  task.kv.scales[page].keys[task.slot] = key;
  task.kv.scales[page].values[task.slot] = value;
}

// Applies RoPE to the non-latent part of each query and of the key, and normalizes the key's latent part. Returns the
// key, which is in the scratch.
const float* rotate_latent(const RopeTask& task) {
  const Index size = task.heads.size, latent = task.heads.latent, rest = size - latent;
  for (Index at = 0; at < task.heads.query * size; at += size) {
    __builtin_memcpy(task.queries + at, task.input + at, latent * sizeof(float));
    rotate(task, task.input + at + latent, rest, task.queries + at + latent);
  }
  if (latent) rms_norm(task.keys, latent, task.key_norm, nullptr, task.scratch);
  rotate(task, task.keys + latent, rest, task.scratch + latent);
  return task.scratch;
}

template <class Element>
void store_head(const RopeTask& task, Index page, const float* key, const float* value, std::int16_t* rounded) {
  const Index size = task.heads.size, slot = task.slot;
  Element* values = page_elements<Element>(task, page) + (kPageTokens + slot / 2 * 2) * size + slot % 2;
  const float key_scale = store_key<Element>(task, page, key, 0, size, rounded);
  const float value_scale = int16::quantize(value, size, kMax<Element>, rounded);
  for (Index i = 0; i < size; ++i) values[2 * i] = static_cast<Element>(rounded[i]);
  store_scales(task, page, key_scale, value_scale);
}

}  // namespace

void rope_store(const RopeTask& task) {
  const Index kv_heads = task.heads.kv, size = task.heads.size;
  float *temp = task.scratch + size + kPadding, *normed_value = temp + size + kPadding;
  const auto norm_and_rotate = [&](const float* head, Norm norm, float* output) {
    if (norm.weight) rms_norm(head, size, norm, nullptr, task.scratch);
    rotate(task, norm.weight ? task.scratch : head, size, output);
    if (task.kv.int8) hadamard_transform(output, size, temp);
  };
  for (Index head = 0; head < kv_heads; ++head) prefetch_slot(task, task.page + head * task.head_stride);
  for (Index head = 0; head < task.heads.query; ++head) {
    norm_and_rotate(task.input + head * size, task.query_norm, task.queries + head * size);
  }
  const float* values = task.keys + kv_heads * size;
  for (Index head = 0; head < kv_heads; ++head) {
    norm_and_rotate(task.keys + head * size, task.key_norm, task.scratch);
    const float* value = values + head * size;
    if (task.value_norm.weight) {
      rms_norm(value, size, task.value_norm, nullptr, normed_value);
      value = normed_value;
    }
    (task.kv.int8 ? store_head<std::int8_t> : store_head<std::int16_t>)(task, task.page + head * task.head_stride,
                                                                        task.scratch, value,
                                                                        reinterpret_cast<std::int16_t*>(temp));
  }
}

void latent_store(const RopeTask& task) {
  const Index size = task.heads.size, latent = task.heads.latent, rest = size - latent;
  const float* key = rotate_latent(task);
  auto* rounded = reinterpret_cast<std::int16_t*>(task.scratch + size + kPadding);
  const float value_scale = store_key<std::int16_t>(task, task.page, key, 0, latent, rounded);
  store_scales(task, task.page, store_key<std::int16_t>(task, task.page, key, latent, rest, rounded), value_scale);
}

void sparse_rope_store(const RopeTask& task, std::byte* slot) {
  const Index size = task.heads.size, latent = task.heads.latent;
  const float* key = rotate_latent(task);
  auto* rounded = reinterpret_cast<std::int16_t*>(task.scratch + size + kPadding);
  const float value_scale = int16::quantize(key, latent, int16::kMax, rounded);
  const float key_scale = int16::quantize(key + latent, size - latent, int16::kMax, rounded + latent);
  *reinterpret_cast<SlotScales*>(slot) = checked_scales(key_scale, value_scale);
  __builtin_memcpy(slot + sizeof(SlotScales), rounded, size * sizeof *rounded);
}

}  // namespace headrace::HEADRACE_ISA
