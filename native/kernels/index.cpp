// An indexer's scores. Each lane is one index head, so a key is read as it lies in its slot.
#include "kernels/entries.h"
#include "kernels/shorts.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kKeys = 6, kWidth = kLanes == 8 ? 2 : 4;  // of a tile
constexpr Index kTileHeads = kWidth * kLanes;

// The heads that pad the last tile weigh nothing.
struct IndexQueries {
  Index heads;
  float* factors;       // each head's weight, times its unit
  std::int16_t* pairs;  // [size / 2][heads][2]
};

IndexQueries round_queries(const IndexTask& task) {
  const Index heads = ceil_div(task.heads, kTileHeads) * kTileHeads, size = task.size;
  const IndexQueries queries{heads, task.scratch, reinterpret_cast<std::int16_t*>(task.scratch + heads)};
  std::int16_t* numbers = queries.pairs + heads * size;
  __builtin_memset(queries.factors, 0, heads * sizeof(float));
  for (Index head = 0; head < task.heads; ++head) {
    const float unit = shorts::quantize(task.queries + head * size, size, shorts::kLargest, numbers);
    queries.factors[head] = task.weights[head] * unit;
    for (Index i = 0; i < size; i += 2) {
      __builtin_memcpy(queries.pairs + i * heads + 2 * head, numbers + i, 2 * sizeof *numbers);
    }
  }
  return queries;
}

const std::byte* slot_at(const IndexTask& task, Index position) {
  return task.slots + task.pages[position / kPageTokens] * task.page_stride + position % kPageTokens * task.slot_bytes;
}

template <int Height>
void score_tile(const IndexTask& task, const IndexQueries& queries, Index first) {
  const std::int16_t* keys[Height];
  for (int row = 0; row < Height; ++row) {
    keys[row] = reinterpret_cast<const std::int16_t*>(slot_at(task, first + row) + sizeof(SlotUnits));
    const std::byte* later = slot_at(task, min(first + row + kPageTokens, task.end - 1));
    for (Index i = 0; i < task.slot_bytes; i += kCacheLine) prefetch(reinterpret_cast<std::uintptr_t>(later + i));
  }
  Floats totals[Height] = {};
  for (Index head = 0; head < queries.heads; head += kTileHeads) {
    shorts::PairTile<Height, kWidth> tile;
    for (Index i = 0; i < task.size; i += 2) {
      tile.add([&](int row) { return keys[row] + i; },
               [&](int v) { return shorts::read(queries.pairs + i * queries.heads + 2 * head + v * shorts::kCount); });
    }
    HEADRACE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const Floats factors = load(queries.factors + head + v * kLanes);
      HEADRACE_UNROLL
      for (int row = 0; row < Height; ++row) {
        totals[row] = multiply_add(max(to_floats(tile.sums[row][v]), Floats{}), factors, totals[row]);
      }
    }
  }
  for (int row = 0; row < Height; ++row) {
    const float score = sum_of(totals[row]) * reinterpret_cast<const SlotUnits*>(keys[row])[-1].key;
    task.scores[first + row] = score == score ? score : kInfinity;
  }
}

}  // namespace

void score_index(const IndexTask& task) {
  const IndexQueries queries = round_queries(task);
  for_each_tile<kKeys>(task.end - task.first, [&](Index offset, Index height) {
    with_constant<kKeys>(height,
                         [&]<int Height>(Constant<Height>) { score_tile<Height>(task, queries, task.first + offset); });
  });
}

}  // namespace headrace::HEADRACE_ISA
