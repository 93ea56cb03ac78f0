// The indexer's scores for sparse attention. Each lane is one index head, so a key is read in place, from its slot.
#include "kernels/entry_points.h"
#include "kernels/int16.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kKeys = 6, kWidth = kLanes == 8 ? 2 : 4;  // of a tile
constexpr Index kTileHeads = kWidth * kLanes;

// One token's quantized index queries. The heads that pad the last tile have a factor of zero.
struct IndexQueries {
  Index heads;
  float* factors;       // each head's weight, times its scale
  std::int16_t* pairs;  // [size / 2][heads][2]
};

IndexQueries quantize_queries(const IndexTask& task) {
  const Index heads = ceil_div(task.heads, kTileHeads) * kTileHeads, size = task.size;
  const IndexQueries queries{heads, task.scratch, reinterpret_cast<std::int16_t*>(task.scratch + heads)};
  std::int16_t* quantized = queries.pairs + heads * size;
  __builtin_memset(queries.factors, 0, heads * sizeof(float));
  for (Index head = 0; head < task.heads; ++head) {
    const float scale = int16::quantize(task.queries + head * size, size, int16::kMax, quantized);
    queries.factors[head] = task.weights[head] * scale;
    for (Index i = 0; i < size; i += 2) {
      __builtin_memcpy(queries.pairs + i * heads + 2 * head, quantized + i, 2 * sizeof *quantized);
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
    keys[row] = reinterpret_cast<const std::int16_t*>(slot_at(task, first + row) + sizeof(SlotScales));
    const std::byte* upcoming = slot_at(task, min(first + row + kPageTokens, task.end - 1));
    for (Index i = 0; i < task.slot_bytes; i += kCacheLine) prefetch(reinterpret_cast<std::uintptr_t>(upcoming + i));
  }
  Floats totals[Height] = {};
  for (Index head = 0; head < queries.heads; head += kTileHeads) {
    int16::PairTile<Height, kWidth> tile;
    for (Index i = 0; i < task.size; i += 2) {
      tile.add([&](int row) { return keys[row] + i; },
               [&](int v) { return int16::read(queries.pairs + i * queries.heads + 2 * head + v * int16::kCount); });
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
    const float score = sum_of(totals[row]) * reinterpret_cast<const SlotScales*>(keys[row])[-1].key;
    task.scores[first + row] = score == score ? score : kInfinity;
  }
}

}  // namespace

void score_index(const IndexTask& task) {
  const IndexQueries queries = quantize_queries(task);
  for_each_tile<kKeys>(task.end - task.first, [&](Index offset, Index height) {
    with_constant<kKeys>(height,
                         [&]<int Height>(Constant<Height>) { score_tile<Height>(task, queries, task.first + offset); });
  });
}

}  // namespace headrace::HEADRACE_ISA
