// Rotates a token's queries and keys, and stores its keys and values.
#include "kernels/entries.h"
#include "kernels/shorts.h"

namespace headrace::HEADRACE_ISA {
namespace {

void norm_and_rotate(const RopeTask& task, const float* head, Norm norm, float* output) {
  if (norm.weight) {
    rms_norm(head, task.heads.size, norm, task.scratch);
    head = task.scratch;
  }
  const Index pairs = task.heads.size / 2;
  for (Index i = 0; i < pairs; i += kLanes) {
    const Floats cos = load(task.turns + i), sin = load(task.turns + pairs + i);
    const Floats x = load(head + i), y = load(head + pairs + i);
    store_first(pairs - i, output + i, x * cos - y * sin);
    store_first(pairs - i, output + pairs + i, y * cos + x * sin);
  }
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

// Other threads write the page's other slots, so this writes no byte but its own.
template <class Number>
void store_head(const RopeTask& task, Index page, const float* key, const float* value, std::int16_t* rounded) {
  const Index size = task.heads.size, slot = task.slot;
  Number* numbers = reinterpret_cast<Number*>(task.kv.numbers + page * task.kv.page_bytes);
  constexpr float kLargest = (1 << (8 * sizeof(Number) - 1)) - 1;
  Number* keys = numbers + 2 * slot;
  Number* values = numbers + (kPageTokens + slot / 2 * 2) * size + slot % 2;

  const float key_unit = shorts::quantize(key, size, kLargest, rounded);
  for (Index i = 0; i < size; i += 2) {
    const Number pair[] = {static_cast<Number>(rounded[i]), static_cast<Number>(rounded[i + 1])};
    __builtin_memcpy(keys + i * kPageTokens, pair, sizeof pair);
  }
  const float value_unit = shorts::quantize(value, size, kLargest, rounded);
  for (Index i = 0; i < size; ++i) values[2 * i] = static_cast<Number>(rounded[i]);

  const bool finite = key_unit + value_unit < kInfinity;
  PageUnits& units = task.kv.units[page];
  units.keys[slot] = finite ? key_unit : __builtin_nanf("");
  units.values[slot] = finite ? value_unit : 0;
}

}  // namespace

void rope_store(const RopeTask& task) {
  const auto [query_heads, kv_heads, size] = task.heads;
  float* spare = task.scratch + size + kSlack;
  const auto turn = [&](const float* head, Norm norm, float* output) {
    norm_and_rotate(task, head, norm, output);
    if (task.kv.int8) spread(output, task.heads.size, spare);
  };
  for (Index head = 0; head < kv_heads; ++head) fetch_slot(task, task.page + head * task.head_stride);
  for (Index head = 0; head < query_heads; ++head) {
    turn(task.qkv + head * size, task.query_norm, task.queries + head * size);
  }
  const float* keys = task.qkv + query_heads * size;
  const float* values = keys + kv_heads * size;
  for (Index head = 0; head < kv_heads; ++head) {
    turn(keys + head * size, task.key_norm, task.scratch);
    (task.kv.int8 ? store_head<std::int8_t> : store_head<std::int16_t>)(task, task.page + head * task.head_stride,
                                                                        task.scratch, values + head * size,
                                                                        reinterpret_cast<std::int16_t*>(spare));
  }
}

}  // namespace headrace::HEADRACE_ISA
