// Rotates a token's queries and keys, and stores its keys and values.
#include "kernels/entries.h"
#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr float kLargestHalf = 65504;

// Stores `count` values `stride` apart. One that float16 cannot hold saturates; a NaN stays a NaN.
void store_saturated(const float* values, Index count, Half* to, Index stride) {
  for (Index i = 0; i < count; i += kLanes) {
    Half halves[kLanes];
    store_halves(halves, min(splat(kLargestHalf), max(splat(-kLargestHalf), load(values + i))));
    for (Index lane = 0; lane < min(kLanes, count - i); ++lane) to[(i + lane) * stride] = halves[lane];
  }
}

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

}  // namespace

void rope_store(const RopeTask& task) {
  const auto [query_heads, kv_heads, size] = task.heads;
  for (Index head = 0; head < query_heads; ++head) {
    norm_and_rotate(task, task.qkv + head * size, task.query_norm, task.queries + head * size);
  }
  const float* keys = task.qkv + query_heads * size;
  const float* values = keys + kv_heads * size;
  for (Index head = 0; head < kv_heads; ++head) {
    Half* page = task.page + head * task.head_stride;
    norm_and_rotate(task, keys + head * size, task.key_norm, task.scratch);
    store_saturated(task.scratch, size, page + task.slot, kPageTokens);
    store_saturated(values + head * size, size, page + (kPageTokens + task.slot) * size, 1);
  }
}

}  // namespace headrace::HEADRACE_ISA
