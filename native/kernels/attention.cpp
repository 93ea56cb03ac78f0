// Causal attention over pages, as two matmuls around a running softmax.
//
// A row is one query head of one token. Each row meets its keys in the blocks that kKeyBlock fixes, in order, and
// never takes a term from past its own position. Which rows share a tile therefore changes nothing.
#include "kernels/entries.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr int kMostRows = kRegisters > 16 ? 6 : kTileRows;
constexpr Index kBlockPages = kKeyBlock / kPageTokens;

// As many vectors as the registers hold, beside the operands.
template <int Height>
constexpr int kWidth = 5 * Height < kRegisters ? 4 : 2;

// What each row carries from block to block.
struct State {
  float* data;
  Index padded_size;

  Index stride() const { return 2 * padded_size + 2 * kLanes; }
  float* query(Index row) const { return data + row * stride(); }  // scaled, so that scores are powers of two
  float* mix(Index row) const { return query(row) + padded_size; }
  float* weight_sums(Index row) const { return mix(row) + padded_size; }
  float* peak(Index row) const { return weight_sums(row) + kLanes; }  // the same in every lane
};

// The pages of one block of keys. The last stands in for any that are missing, whose scores nobody reads.
struct Block {
  const Half* pages[kBlockPages];
  Index size;
  // From each page to its counterpart in the block that comes next. A tile that fetches asks for what it finds there.
  Index onward[kBlockPages];
};

void fetch(const Half* address) { prefetch(reinterpret_cast<std::uintptr_t>(address)); }

template <int Height, bool Fetches>
__attribute__((noinline)) void score(const Block& block, Index keys, const float* queries, Index stride,
                                     float* scores) {
  constexpr int Width = kWidth<Height>;
  constexpr Index kPages = ceil_div(Width * kLanes, kPageTokens);
  for (Index first = 0; first < keys; first += Width * kLanes) {
    const Index page = first / kPageTokens, slot = Width * kLanes < kPageTokens ? first % kPageTokens : 0;
    Tile<Height, Width> tile;
    tile.clear();
    const auto add_dimension = [&](Index i) __attribute__((always_inline)) {
      tile.add(queries + i, stride, [&](int v) {
        const Index key = v * kLanes;
        return load_halves(block.pages[page + key / kPageTokens] + i * kPageTokens + slot + key % kPageTokens);
      });
    };
    for (Index i = 0; i < block.size; i += 2) {
      if constexpr (Fetches) {
        for (Index p = 0; p < kPages; ++p) fetch(block.pages[page + p] + block.onward[page + p] + i * kPageTokens);
      }
      add_dimension(i);
      add_dimension(i + 1);
    }
    tile.store_to(scores + first, kKeyBlock);
  }
}

// Turns one row's scores into weights, and rescales what it has gathered if they hold a new peak.
void soften(const State& state, Index row, float* scores, Index keys) {
  const Index last = (keys - 1) / kLanes * kLanes;
  if (keys - last < kLanes) store(scores + last, keep_first(keys - last, load(scores + last), -kInfinity));
  const Floats old_peak = load(state.peak(row));
  Floats highest = old_peak;
  for (Index i = 0; i < keys; i += kLanes) highest = max(load(scores + i), highest);
  const Floats peak = splat(max_of(highest));

  Floats sums{};
  for (Index i = 0; i < keys; i += kLanes) {
    const Floats weights = exp2(load(scores + i) - peak);
    store(scores + i, weights);
    sums += weights;
  }
  const Floats fade = exp2(old_peak - peak);
  float* mix = state.mix(row);
  for (Index i = 0; i < state.padded_size; i += kLanes) store(mix + i, load(mix + i) * fade);
  store(state.weight_sums(row), multiply_add(load(state.weight_sums(row)), fade, sums));
  store(state.peak(row), peak);
}

// Adds the weighted values of keys `from` to `to` to each row's mix, from `column` on.
template <int Height, bool Fetches, int Width = kWidth<Height>>
__attribute__((noinline)) void gather(const Block& block, Index from, Index to, const float* weights, float* mix,
                                      Index stride, Index column = 0) {
  const Index size = block.size;
  for (; column + (Width - 1) * kLanes < size; column += Width * kLanes) {
    Tile<Height, Width> tile;
    tile.load_from(mix + column, stride);
    for (Index key = from; key < to;) {
      const Index page = key / kPageTokens, end = min(to, (page + 1) * kPageTokens), onward = block.onward[page];
      const Half* value = block.pages[page] + (kPageTokens + key % kPageTokens) * size + column;
#pragma GCC unroll 4
      for (; key < end; ++key, value += size) {
        if constexpr (Fetches) {
          for (Index i = 0; i < Width * kLanes; i += kCacheLine / sizeof(Half)) fetch(value + onward + i);
        }
        tile.add(weights + key, kKeyBlock, [&](int v) { return load_halves(value + v * kLanes); });
      }
    }
    tile.store_to(mix + column, stride);
  }
  if constexpr (Width > 1) {
    if (column < size) gather<Height, Fetches, Width / 2>(block, from, to, weights, mix, stride, column);
  }
}

// `keys` tells how many of the block's keys each row sees. It never falls from one row to the next.
template <int Height, bool Fetches>
void attend_tile(const State& state, const Block& block, Index first_row, const Index* keys) {
  alignas(kCacheLine) float scores[Height * kKeyBlock];
  score<Height, Fetches>(block, keys[Height - 1], state.query(first_row), state.stride(), scores);
  for (int i = 0; i < Height; ++i) soften(state, first_row + i, scores + i * kKeyBlock, keys[i]);
  gather<Height, Fetches>(block, 0, keys[0], scores, state.mix(first_row), state.stride());
  // A zero weight would not do as a mask: the value under it may be NaN.
  for (int i = 1; i < Height; ++i) {
    if (keys[i] == keys[0]) continue;
    gather<1, false>(block, keys[0], keys[i], scores + i * kKeyBlock, state.mix(first_row + i), 0);
  }
}

// The queries from `first` to `end`, which have the block of keys at `start` in common.
struct Party {
  Index start, first, end;
};

Index keys_seen(const Query& query, Index start) { return min(query.position + 1 - start, kKeyBlock); }

// Whether `next` sees all that `query` sees of the block at `start`, in the same pages.
bool shares_block(const Query& query, const Query& next, Index start) {
  const Index keys = keys_seen(query, start), page = start / kPageTokens;
  if (keys_seen(next, start) < keys) return false;
  return query.pages == next.pages ||
         __builtin_memcmp(query.pages + page, next.pages + page, ceil_div(keys, kPageTokens) * sizeof(Index)) == 0;
}

// The first party at `start` among the queries from `first` on, or an empty one.
Party find_party(const AttentionTask& task, Index start, Index first) {
  while (first < task.count && task.queries[first].position < start) ++first;
  Index end = min(first + 1, task.count);
  while (end < task.count && shares_block(task.queries[end - 1], task.queries[end], start)) ++end;
  return {start, first, end};
}

Index page_offset(const AttentionTask& task, Party party, Index page) {
  const Query& furthest = task.queries[party.end - 1];
  return furthest.pages[min(party.start / kPageTokens + page, furthest.position / kPageTokens)];
}

void attend_block(const AttentionTask& task, const State& state, Party party, Party next) {
  Block block;
  block.size = task.size;
  for (Index page = 0; page < kBlockPages; ++page) {
    const Index offset = page_offset(task, party, page);
    block.pages[page] = task.kv + offset;
    block.onward[page] = next.first < next.end ? page_offset(task, next, page) - offset : 0;
  }
  for_each_tile<kMostRows>((party.end - party.first) * task.group, [&](Index offset, Index height) {
    const Index row = party.first * task.group + offset;
    Index keys[kMostRows];
    for (Index i = 0; i < height; ++i) keys[i] = keys_seen(task.queries[(row + i) / task.group], party.start);
    with_constant<kMostRows>(height, [&]<int Height>(Constant<Height>) {
      (offset == 0 ? attend_tile<Height, true> : attend_tile<Height, false>)(state, block, row, keys);
    });
  });
}

float* head_of(const AttentionTask& task, Rows rows, Index row) {
  return rows.data + task.queries[row / task.group].row * rows.stride + row % task.group * task.size;
}

void begin_row(const AttentionTask& task, const State& state, Index row) {
  const float* query = head_of(task, task.input, row);
  for (Index i = 0; i < task.size; i += kLanes) {
    store(state.query(row) + i, load(query + i) * (task.scale * kLog2E));
    store(state.mix(row) + i, Floats{});
  }
  store(state.weight_sums(row), Floats{});
  store(state.peak(row), splat(-__FLT_MAX__));
}

void end_row(const AttentionTask& task, const State& state, Index row) {
  float* output = head_of(task, task.output, row);
  const float factor = 1 / sum_of(load(state.weight_sums(row)));
  for (Index i = 0; i < task.size; i += kLanes)
    store_first(task.size - i, output + i, load(state.mix(row) + i) * factor);
}

}  // namespace

void attention(const AttentionTask& task) {
  const State state{task.scratch, ceil_div(task.size, kLanes) * kLanes};
  const Index rows = task.count * task.group;
  for (Index row = 0; row < rows; ++row) begin_row(task, state, row);
  for (Party party = find_party(task, 0, 0), next; party.first < party.end; party = next) {
    next = find_party(task, party.start, party.end);
    if (next.first == next.end) next = find_party(task, party.start + kKeyBlock, 0);
    attend_block(task, state, party, next);
  }
  for (Index row = 0; row < rows; ++row) end_row(task, state, row);
}

}  // namespace headrace::HEADRACE_ISA
