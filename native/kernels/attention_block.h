// A few rows against one block of keys: two matmuls in whole numbers, around a softmax.
#pragma once

#include "kernels/curves.h"
#include "kernels/shorts.h"

namespace headrace::HEADRACE_ISA {

constexpr int kAttendingWidth = kLanes == 8 ? 2 : 4;  // in vectors; they span whole pages of keys
constexpr int kShortTile = 4;
constexpr Index kBlockPages = kKeyBlock / kPageTokens;
constexpr Index kScoreStride = kKeyBlock + kMaxLanes;
constexpr int kAtOnce =
    4;  // vectors of scores. A range of keys starts at a multiple of that, so sums keep their order.

struct Range {
  Index first, end;
};

inline Index clamp(Index value, Range range) { return value < range.first ? range.first : min(value, range.end - 1); }

// Some of the numbers that a page holds for each token.
struct Part {
  Index first, size;
  float (PageUnits::*units)[kPageTokens];
};

// Key k weighs 2^(score[k] - peak). `mix` times `unit` is the sum of the weighted values.
struct __attribute__((may_alias)) Summary {
  float peak, total_weight, unit;

  float* mix() { return reinterpret_cast<float*>(this) + kSummaryHeader; }
};

inline Summary& summary_at(Rows rows, Index row) { return *reinterpret_cast<Summary*>(rows.data + row * rows.stride); }

// The nearest page stands in for any that no row sees, whose scores nobody reads.
struct KeyBlock {
  const std::byte* pages[kBlockPages];
  const std::byte* ahead[kBlockPages];  // the page to fetch from memory while each is being read
  const PageUnits* units[kBlockPages];
  Index start;   // the position of its first key
  bool fetches;  // whether any page ahead is another
};

template <class Number>
const Number* numbers_in(const std::byte* page) {
  return reinterpret_cast<const Number*>(page);
}

template <Index Bytes>
HEADRACE_INLINE void fetch_lines(const void* from) {
  HEADRACE_UNROLL
  for (Index i = 0; i < Bytes; i += kCacheLine) prefetch(reinterpret_cast<std::uintptr_t>(from) + i);
  asm volatile("");  // GCC drops a call to a function that only prefetches
}

// A short tile, or a bare loop, would ask for lines faster than memory can serve them. The processor then drops
// requests, and each costs a whole wait later. A chain of multiplications beside the tile's work keeps it to six cycles
// a line.
class Pace {
 public:
  explicit Pace(bool needed) : needed_(needed) {}

  template <Index Bytes>
  HEADRACE_INLINE void fetched() {
    if (!needed_) return;
    HEADRACE_UNROLL
    for (Index i = 0; i < 2 * Bytes / kCacheLine; ++i) {
      chain_ *= chain_;
      asm volatile("" : "+r"(chain_));
    }
  }

 private:
  bool needed_;
  std::uint32_t chain_ = 1;
};

// Writes each row's scores, in its query's unit. The queries are [size / 2][rows][2].
template <class Number, int Height>
__attribute__((noinline)) void score_keys(const KeyBlock& block, const Part& part, Range keys,
                                          const std::int16_t* queries, Index rows, float* scores) {
  constexpr Index kPages = kAttendingWidth * kLanes / kPageTokens;
  const Index start = part.first, end = start + part.size;
  const auto unit = part.units;
  Pace pace(Height <= kShortTile && block.fetches);
  for (Index first = keys.first; first < keys.end; first += kPages * kPageTokens) {
    const Index page = first / kPageTokens;
    shorts::PairTile<Height, kAttendingWidth> tile;
    for (Index i = start; i < end; i += 2) {
      HEADRACE_UNROLL
      for (Index p = 0; p < kPages; ++p) fetch_lines<1>(numbers_in<Number>(block.ahead[page + p]) + i * kPageTokens);
      pace.fetched<kPages * kPageTokens * 2 * sizeof(Number)>();
      tile.add([&](int row) { return queries + i * rows + 2 * row; },
               [&](int v) {
                 const Index key = v * kLanes;
                 return shorts::read(numbers_in<Number>(block.pages[page + key / kPageTokens]) + i * kPageTokens +
                                     key % kPageTokens * 2);
               });
    }
    Floats units[kAttendingWidth];
    HEADRACE_UNROLL
    for (int v = 0; v < kAttendingWidth; ++v) {
      units[v] = load(block.units[page + v * kLanes / kPageTokens]->*unit + v * kLanes % kPageTokens);
    }
    tile.store_to(scores + first, kScoreStride, [&](int v, Floats sums) { return sums * units[v]; });
  }
}

// Brings a row's scores from their unit to one, and softly within `cap` of zero.
inline void cap_scores(Range keys, float* scores, float unit, float cap) {
  for (Index i = keys.first; i < keys.end; i += kLanes) {
    store(scores + i, hyperbolic_tangent(load(scores + i) * (unit / cap)) * cap);
  }
}

// Turns scores into whole weights, which include the values' units, and writes all of each summary but its mix. A row
// sees the keys in `seen[row]`, and gives the others a weight of zero. Each pass takes all rows, to overlap their
// waits.
inline void soften(const KeyBlock& block, Range keys, Index height, const Range* seen, const float* query_units,
                   float* scores, std::int16_t* weights, Rows summaries) {
  const Index first = keys.first, end = ceil_div(keys.end, kAtOnce * kLanes) * kAtOnce * kLanes;
  float highest[kAttendingRows], mass[kAttendingRows];
  for (Index row = 0; row < height; ++row) {
    float* own = scores + row * kScoreStride;
    for (Index i = first; i < seen[row].first; ++i) own[i] = -kInfinity;
    for (Index i = seen[row].end / kLanes * kLanes; i < end; i += kLanes) {
      store(own + i, keep_first(seen[row].end - i, load(own + i), -kInfinity));
    }
    Floats even = splat(-kInfinity), odd = even;
    for (Index i = first; i < end; i += shorts::kCount) {
      even = max(load(own + i), even);
      odd = max(load(own + i + kLanes), odd);
    }
    highest[row] = max_of(max(even, odd));
  }
  for (Index row = 0; row < height; ++row) {
    float* own = scores + row * kScoreStride;
    const Floats peak = splat(highest[row]), unit = splat(query_units[row]);
    Floats totals{}, masses{};
    for (Index i = first, page = first / kPageTokens; i < end;
         i += kAtOnce * kLanes, page += kAtOnce * kLanes / kPageTokens) {
      Floats some[kAtOnce];
      HEADRACE_UNROLL
      for (int v = 0; v < kAtOnce; ++v) some[v] = (load(own + i + v * kLanes) - peak) * unit;
      exp2_each(some);
      totals += (some[0] + some[1]) + (some[2] + some[3]);
      HEADRACE_UNROLL
      for (int v = 0; v < kAtOnce; ++v) {
        some[v] *= load(block.units[page + v * kLanes / kPageTokens]->values + v * kLanes % kPageTokens);
        store(own + i + v * kLanes, some[v]);
      }
      masses += (some[0] + some[1]) + (some[2] + some[3]);
    }
    mass[row] = sum_of(masses);
    summary_at(summaries, row) = {highest[row] * query_units[row], sum_of(totals), mass[row] * (1 / shorts::kLargest)};
  }
  // A row's weights add up to the largest number, so its weighted values fit in 32 bits.
  for (Index row = 0; row < height; ++row) {
    const float* own = scores + row * kScoreStride;
    const Floats factor = splat(shorts::kLargest / mass[row]);
    for (Index i = first; i < end; i += shorts::kCount) {
      shorts::write(weights + row * kKeyBlock + i,
                    shorts::rounded(load(own + i) * factor, load(own + i + kLanes) * factor));
    }
  }
}

// Writes each row's mix, from `column` on.
template <class Number, int Height, int Width = kAttendingWidth>
__attribute__((noinline)) void mix_values(const KeyBlock& block, const Part& part, Range keys,
                                          const std::int16_t* weights, Rows summaries, Index column = 0) {
  constexpr Index kRead = Width * shorts::kCount;  // numbers, for each pair of keys
  const Index start = part.first * kPageTokens, size = part.size;
  Pace pace(Height <= kShortTile && block.fetches);
  for (; column + (Width - 2) * kLanes < size; column += Width * kLanes) {
    shorts::PairTile<Height, Width> tile;
    for (Index key = keys.first, page = key / kPageTokens; key < keys.end; ++page) {
      const Number* values = numbers_in<Number>(block.pages[page]) + start + 2 * column;
      const Number* ahead = numbers_in<Number>(block.ahead[page]) + start + kPageTokens * column;
      for (const Index end = min(keys.end, key + kPageTokens); key < end;
           key += 2, values += 2 * size, ahead += kRead) {
        fetch_lines<kRead * sizeof(Number)>(ahead);
        pace.fetched<kRead * sizeof(Number)>();
        tile.add([&](int row) { return weights + row * kKeyBlock + key; },
                 [&](int v) { return shorts::read(values + v * shorts::kCount); });
      }
    }
    tile.store_to(summary_at(summaries, 0).mix() + column, summaries.stride, [](int, Floats sums) { return sums; });
  }
  if constexpr (Width > 2) {
    if (column < size) mix_values<Number, Height, Width / 2>(block, part, keys, weights, summaries, column);
  }
}

}  // namespace headrace::HEADRACE_ISA
