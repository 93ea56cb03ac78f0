// Computes the indexer's scores, by which sparse attention selects its keys.
//
// The indexer is a small set of extra query heads, with one index key for each token (see `Indexer` in
// backends/ops.py). A key's score is the sum over the index heads of weight * max(0, query . key). Each vector lane
// computes one head, so a key is only ever broadcast, and can be read straight from its KV slot without being
// transposed.
#include "kernels/entry_points.h"
#include "kernels/int16.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kTileKeys = 6, kTileVectors = kLanes == 8 ? 2 : 4;  // the keys and the vectors of heads in a tile
constexpr Index kTileHeads = kTileVectors * kLanes;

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

template <int TileRows>
void score_tile(const IndexTask& task, const IndexQueries& queries, Index first) {
  const std::int16_t* keys[TileRows];
  for (int row = 0; row < TileRows; ++row) {
    keys[row] = reinterpret_cast<const std::int16_t*>(slot_at(task, first + row) + sizeof(SlotScales));
    const std::byte* upcoming = slot_at(task, min(first + row + kPageTokens, task.end - 1));
    for (Index i = 0; i < task.slot_bytes; i += kCacheLine) prefetch(reinterpret_cast<std::uintptr_t>(upcoming + i));
  }
  Floats totals[TileRows] = {};
  for (Index head = 0; head < queries.heads; head += kTileHeads) {
    int16::PairTile<TileRows, kTileVectors> tile;
    for (Index i = 0; i < task.size; i += 2) {
      tile.add([&](int row) { return keys[row] + i; },
               [&](int v) { return int16::read(queries.pairs + i * queries.heads + 2 * head + v * int16::kCount); });
    }
    HEADRACE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats factors = load(queries.factors + head + v * kLanes);
      HEADRACE_UNROLL
      for (int row = 0; row < TileRows; ++row) {
        totals[row] = multiply_add(max(to_floats(tile.sums[row][v]), Floats{}), factors, totals[row]);
      }
    }
  }
  for (int row = 0; row < TileRows; ++row) {
    const float score = sum_of(totals[row]) * reinterpret_cast<const SlotScales*>(keys[row])[-1].key;
    task.scores[first + row] = score == score ? score : kInfinity;
  }
}

}  // namespace

void score_index(const IndexTask& task) {
  const IndexQueries queries = quantize_queries(task);
  for_each_tile<kTileKeys>(task.end - task.first, [&](Index offset, Index tile_rows) {
    with_constant<kTileKeys>(
        tile_rows, [&]<int TileRows>(Constant<TileRows>) { score_tile<TileRows>(task, queries, task.first + offset); });
  });
}

}  // namespace headrace::HEADRACE_ISA
