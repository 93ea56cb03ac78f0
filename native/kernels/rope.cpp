// Rotates a token's queries and keys, and stores its keys and values.
#include "kernels/entries.h"
#include "kernels/shorts.h"

namespace headrace::HEADRACE_ISA {
namespace {

void rotate(const RopeTask& task, const float* head, Index size, float* output) {
  const Index pairs = task.pairs;
  for (Index i = 0; i < pairs; i += kLanes) {
    const Floats cos = load(task.turns + i), sin = load(task.turns + pairs + i);
    const Floats x = load(head + i), y = load(head + pairs + i);
    store_first(pairs - i, output + i, x * cos - y * sin);
    store_first(pairs - i, output + pairs + i, y * cos + x * sin);
  }
  for (Index i = 2 * pairs; i < size; i += kLanes) store_first(size - i, output + i, load(head + i));
}

// A few channels of a key are far larger than the rest, and would use up 8 bits. A Hadamard transform spreads them over
// the head. It is a rotation, so doing the same to queries leaves the scores as they were.
void spread(float* __restrict head, Index size, float* __restrict spare) {
  constexpr float kRootHalf = 0.70710678f;
  const Index pairs = size / 2;
  for (Index rest = size; rest % 2 == 0; rest /= 2) {
    for (Index i = 0; i < pairs; ++i) {
      spare[i] = (head[2 * i] + head[2 * i + 1]) * kRootHalf;
      spare[pairs + i] = (head[2 * i] - head[2 * i + 1]) * kRootHalf;
    }
    __builtin_memcpy(head, spare, size * sizeof(float));
  }
}

// Asks early for the lines that hold a token's units and value, which are seldom in a cache.
HEADRACE_INLINE void fetch_slot(const RopeTask& task, Index page) {
  prefetch(reinterpret_cast<std::uintptr_t>(task.kv.units[page].keys));
  prefetch(reinterpret_cast<std::uintptr_t>(task.kv.units[page].values));
  const Index pair_bytes = task.kv.page_bytes / kPageTokens;
  const std::byte* pair = task.kv.numbers + page * task.kv.page_bytes + (kPageTokens + task.slot) / 2 * pair_bytes;
  for (Index i = 0; i < pair_bytes; i += kCacheLine) prefetch(reinterpret_cast<std::uintptr_t>(pair + i));
}

template <class Number>
constexpr float kLargest = (1 << (8 * sizeof(Number) - 1)) - 1;

template <class Number>
Number* numbers_of(const RopeTask& task, Index page) {
  return reinterpret_cast<Number*>(task.kv.numbers + page * task.kv.page_bytes);
}

// Other threads write the page's other slots, so these three write no byte but their own.
// Stores `size` of a key's numbers from `first` on, and returns their unit.
template <class Number>
float store_key(const RopeTask& task, Index page, const float* key, Index first, Index size, std::int16_t* rounded) {
  Number* keys = numbers_of<Number>(task, page) + first * kPageTokens + 2 * task.slot;
  const float unit = shorts::quantize(key + first, size, kLargest<Number>, rounded);
  for (Index i = 0; i < size; i += 2) {
    const Number pair[] = {static_cast<Number>(rounded[i]), static_cast<Number>(rounded[i + 1])};
    __builtin_memcpy(keys + i * kPageTokens, pair, sizeof pair);
  }
  return unit;
}

SlotUnits sound_units(float key_unit, float value_unit) {
  return key_unit + value_unit < kInfinity ? SlotUnits{key_unit, value_unit} : SlotUnits{__builtin_nanf(""), 0};
}

void store_units(const RopeTask& task, Index page, float key_unit, float value_unit) {
  const auto [key, value] = sound_units(key_unit, value_unit);
  task.kv.units[page].keys[task.slot] = key;
  task.kv.units[page].values[task.slot] = value;
}

// Rotates what follows the latent part of each query and of the key, and returns the key, which is in the scratch.
const float* turn_latent(const RopeTask& task) {
  const Index size = task.heads.size, latent = task.heads.latent, rest = size - latent;
  for (Index at = 0; at < task.heads.query * size; at += size) {
    __builtin_memcpy(task.queries + at, task.input + at, latent * sizeof(float));
    rotate(task, task.input + at + latent, rest, task.queries + at + latent);
  }
  if (latent) rms_norm(task.keys, latent, task.key_norm, nullptr, task.scratch);
  rotate(task, task.keys + latent, rest, task.scratch + latent);
  return task.scratch;
}

template <class Number>
void store_head(const RopeTask& task, Index page, const float* key, const float* value, std::int16_t* rounded) {
  const Index size = task.heads.size, slot = task.slot;
  Number* values = numbers_of<Number>(task, page) + (kPageTokens + slot / 2 * 2) * size + slot % 2;
  const float key_unit = store_key<Number>(task, page, key, 0, size, rounded);
  const float value_unit = shorts::quantize(value, size, kLargest<Number>, rounded);
  for (Index i = 0; i < size; ++i) values[2 * i] = static_cast<Number>(rounded[i]);
  store_units(task, page, key_unit, value_unit);
}

}  // namespace

void rope_store(const RopeTask& task) {
  const Index kv_heads = task.heads.kv, size = task.heads.size;
  float* spare = task.scratch + size + kSlack;
  const auto turn = [&](const float* head, Norm norm, float* output) {
    if (norm.weight) rms_norm(head, size, norm, nullptr, task.scratch);
    rotate(task, norm.weight ? task.scratch : head, size, output);
    if (task.kv.int8) spread(output, size, spare);
  };
  for (Index head = 0; head < kv_heads; ++head) fetch_slot(task, task.page + head * task.head_stride);
  for (Index head = 0; head < task.heads.query; ++head) {
    turn(task.input + head * size, task.query_norm, task.queries + head * size);
  }
  const float* values = task.keys + kv_heads * size;
  for (Index head = 0; head < kv_heads; ++head) {
    turn(task.keys + head * size, task.key_norm, task.scratch);
    (task.kv.int8 ? store_head<std::int8_t> : store_head<std::int16_t>)(task, task.page + head * task.head_stride,
                                                                        task.scratch, values + head * size,
                                                                        reinterpret_cast<std::int16_t*>(spare));
  }
}

void latent_store(const RopeTask& task) {
  const Index size = task.heads.size, latent = task.heads.latent, rest = size - latent;
  const float* key = turn_latent(task);
  auto* rounded = reinterpret_cast<std::int16_t*>(task.scratch + size + kSlack);
  const float value_unit = store_key<std::int16_t>(task, task.page, key, 0, latent, rounded);
  store_units(task, task.page, store_key<std::int16_t>(task, task.page, key, latent, rest, rounded), value_unit);
}

void slot_store(const RopeTask& task, std::byte* slot) {
  const Index size = task.heads.size, latent = task.heads.latent;
  const float* key = turn_latent(task);
  auto* rounded = reinterpret_cast<std::int16_t*>(task.scratch + size + kSlack);
  const float value_unit = shorts::quantize(key, latent, shorts::kLargest, rounded);
  const float key_unit = shorts::quantize(key + latent, size - latent, shorts::kLargest, rounded + latent);
  *reinterpret_cast<SlotUnits*>(slot) = sound_units(key_unit, value_unit);
  __builtin_memcpy(slot + sizeof(SlotUnits), rounded, size * sizeof *rounded);
}

}  // namespace headrace::HEADRACE_ISA
