// Attention of a tile of rows over one block of keys: two integer matmuls with a softmax between them. The top of
// attention.cpp defines row, tile and block.
#pragma once

#include "kernels/activations.h"
#include "kernels/int16.h"

namespace headrace::HEADRACE_ISA {

// The width of a tile, in vectors. A tile's keys always span whole pages.
constexpr int kAttentionTileWidth = kLanes == 8 ? 2 : 4;
// A tile with at most this many rows throttles its prefetches.
constexpr int kShortTile = 4;
constexpr Index kBlockPages = kKeyBlock / kPageTokens;
constexpr Index kScoreStride = kKeyBlock + kMaxLanes;
// One iteration of the softmax handles this many vectors of scores. The range of keys that a tile computes always
// starts on an iteration's boundary, so a row's terms are summed in the same order wherever the range starts.
constexpr int kSoftmaxVectors = 4;

struct Range {
  Index first, end;
};

inline Index clamp(Index value, Range range) { return value < range.first ? range.first : min(value, range.end - 1); }

// A range of the elements that a page holds for each token, and the scales that apply to them.
struct HeadSlice {
  Index first, size;
  float (PageScales::*scales)[kPageTokens];
};

// Online softmax state. Key k has the weight 2^(score[k] - max_score), and `accumulator` times `scale` is the weighted
// sum of the values.
struct __attribute__((may_alias)) AttentionState {
  float max_score, weight_sum, scale;

  float* accumulator() { return reinterpret_cast<float*>(this) + kStateHeader; }
};

inline AttentionState& state_at(Rows rows, Index row) {
  return *reinterpret_cast<AttentionState*>(rows.data + row * rows.stride);
}

// The KV pages of one block of keys. If no row attends to a page, its entry points to the nearest page that a row does
// attend to. Every entry is therefore safe to read, and the scores from such a stand-in page are never used.
struct KeyBlock {
  const std::byte* pages[kBlockPages];
  const std::byte* prefetch_pages[kBlockPages];  // the page to prefetch while each page is read
  const PageScales* scales[kBlockPages];
  Index start;          // the position of the block's first key
  bool has_prefetches;  // whether any `prefetch_pages` differ from `pages`
};

template <class Element>
const Element* elements_of(const std::byte* page) {
  return reinterpret_cast<const Element*>(page);
}

template <Index Bytes>
HEADRACE_INLINE void prefetch_lines(const void* from) {
  HEADRACE_UNROLL
  for (Index i = 0; i < Bytes; i += kCacheLine) prefetch(reinterpret_cast<std::uintptr_t>(from) + i);
  asm volatile("");  // GCC drops a call to a function that only prefetches
}

// Slows down a loop that prefetches.
//
// A tile with few rows, or a loop that only prefetches, would request cache lines faster than memory can serve them.
// The processor then drops prefetches, and each dropped line costs a full cache miss later. `wait_for` runs a chain of
// dependent multiplications alongside the loop's real work, which limits the rate to one cache line in six cycles.
class PrefetchThrottle {
 public:
  explicit PrefetchThrottle(bool needed) : needed_(needed) {}

  template <Index Bytes>
  HEADRACE_INLINE void wait_for() {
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

// Writes each row's scores, not yet multiplied by its query's scale. The queries are [size / 2][rows][2].
template <class Element, int TileRows>
__attribute__((noinline)) void compute_scores(const KeyBlock& block, const HeadSlice& slice, Range keys,
                                              const std::int16_t* queries, Index rows, float* scores) {
  constexpr Index kPages = kAttentionTileWidth * kLanes / kPageTokens;
  const Index start = slice.first, end = start + slice.size;
  const auto member = slice.scales;
  PrefetchThrottle throttle(TileRows <= kShortTile && block.has_prefetches);
  for (Index first = keys.first; first < keys.end; first += kPages * kPageTokens) {
    const Index page = first / kPageTokens;
    int16::PairTile<TileRows, kAttentionTileWidth> tile;
    for (Index i = start; i < end; i += 2) {
      HEADRACE_UNROLL
      for (Index p = 0; p < kPages; ++p)
        prefetch_lines<1>(elements_of<Element>(block.prefetch_pages[page + p]) + i * kPageTokens);
      throttle.wait_for<kPages * kPageTokens * 2 * sizeof(Element)>();
      tile.add([&](int row) { return queries + i * rows + 2 * row; },
               [&](int v) {
                 const Index key = v * kLanes;
                 return int16::read(elements_of<Element>(block.pages[page + key / kPageTokens]) + i * kPageTokens +
                                    key % kPageTokens * 2);
               });
    }
    Floats scales[kAttentionTileWidth];
    HEADRACE_UNROLL
    for (int v = 0; v < kAttentionTileWidth; ++v) {
      scales[v] = load(block.scales[page + v * kLanes / kPageTokens]->*member + v * kLanes % kPageTokens);
    }
    tile.store_to(scores + first, kScoreStride, [&](int v, Floats sums) { return sums * scales[v]; });
  }
}

// Multiplies a row's scores by `scale`, and applies the soft cap.
inline void soft_cap_scores(Range keys, float* scores, float scale, float cap) {
  for (Index i = keys.first; i < keys.end; i += kLanes) {
    store(scores + i, fast_tanh(load(scores + i) * (scale / cap)) * cap);
  }
}

// Converts a tile's scores to int16 softmax weights, and writes the header of each row's state. Each weight is
// multiplied by the scale of its key's value, so that `accumulate_values` can use the stored integers directly. A row
// attends to the keys in `visible[row]`, and gives the other keys a weight of zero.
//
// There are three passes: find the maximum score, exponentiate, and round to int16. Each pass covers all rows before
// the next pass begins, so that the processor can overlap the rows' latencies.
inline void softmax(const KeyBlock& block, Range keys, Index tile_rows, const Range* visible, const float* query_scales,
                    float* scores, std::int16_t* weights, Rows states) {
  const Index first = keys.first, end = ceil_div(keys.end, kSoftmaxVectors * kLanes) * kSoftmaxVectors * kLanes;
  float max_scores[kAttentionTileRows], mass[kAttentionTileRows];
  for (Index row = 0; row < tile_rows; ++row) {
    float* row_scores = scores + row * kScoreStride;
    for (Index i = first; i < visible[row].first; ++i) row_scores[i] = -kInfinity;
    for (Index i = visible[row].end / kLanes * kLanes; i < end; i += kLanes) {
      store(row_scores + i, keep_first(visible[row].end - i, load(row_scores + i), -kInfinity));
    }
    Floats even = splat(-kInfinity), odd = even;
    for (Index i = first; i < end; i += int16::kCount) {
      even = max(load(row_scores + i), even);
      odd = max(load(row_scores + i + kLanes), odd);
    }
    max_scores[row] = max_of(max(even, odd));
  }
  for (Index row = 0; row < tile_rows; ++row) {
    float* row_scores = scores + row * kScoreStride;
    const Floats max_score = splat(max_scores[row]), scale = splat(query_scales[row]);
    Floats totals{}, masses{};
    for (Index i = first, page = first / kPageTokens; i < end;
         i += kSoftmaxVectors * kLanes, page += kSoftmaxVectors * kLanes / kPageTokens) {
      Floats terms[kSoftmaxVectors];
      HEADRACE_UNROLL
      for (int v = 0; v < kSoftmaxVectors; ++v) terms[v] = (load(row_scores + i + v * kLanes) - max_score) * scale;
      exp2_each(terms);
      totals += (terms[0] + terms[1]) + (terms[2] + terms[3]);
      HEADRACE_UNROLL
      for (int v = 0; v < kSoftmaxVectors; ++v) {
        terms[v] *= load(block.scales[page + v * kLanes / kPageTokens]->values + v * kLanes % kPageTokens);
        store(row_scores + i + v * kLanes, terms[v]);
      }
      masses += (terms[0] + terms[1]) + (terms[2] + terms[3]);
    }
    mass[row] = sum_of(masses);
    state_at(states, row) = {max_scores[row] * query_scales[row], sum_of(totals), mass[row] * (1 / int16::kMax)};
  }
  // A row's weights sum to the largest int16, so its weighted sum of values fits in 32 bits.
  for (Index row = 0; row < tile_rows; ++row) {
    const float* row_scores = scores + row * kScoreStride;
    const Floats factor = splat(int16::kMax / mass[row]);
    for (Index i = first; i < end; i += int16::kCount) {
      int16::write(weights + row * kKeyBlock + i,
                   int16::rounded(load(row_scores + i) * factor, load(row_scores + i + kLanes) * factor));
    }
  }
}

// Writes each row's weighted sum of values to its state's accumulator, starting at `column`.
template <class Element, int TileRows, int Width = kAttentionTileWidth>
__attribute__((noinline)) void accumulate_values(const KeyBlock& block, const HeadSlice& slice, Range keys,
                                                 const std::int16_t* weights, Rows states, Index column = 0) {
  constexpr Index kElementsRead = Width * int16::kCount;  // the elements that the tile reads for each pair of keys
  const Index start = slice.first * kPageTokens, size = slice.size;
  PrefetchThrottle throttle(TileRows <= kShortTile && block.has_prefetches);
  for (; column + (Width - 2) * kLanes < size; column += Width * kLanes) {
    int16::PairTile<TileRows, Width> tile;
    for (Index key = keys.first, page = key / kPageTokens; key < keys.end; ++page) {
      const Element* values = elements_of<Element>(block.pages[page]) + start + 2 * column;
      const Element* upcoming = elements_of<Element>(block.prefetch_pages[page]) + start + kPageTokens * column;
      for (const Index end = min(keys.end, key + kPageTokens); key < end;
           key += 2, values += 2 * size, upcoming += kElementsRead) {
        prefetch_lines<kElementsRead * sizeof(Element)>(upcoming);
        throttle.wait_for<kElementsRead * sizeof(Element)>();
        tile.add([&](int row) { return weights + row * kKeyBlock + key; },
                 [&](int v) { return int16::read(values + v * int16::kCount); });
      }
    }
    tile.store_to(state_at(states, 0).accumulator() + column, states.stride, [](int, Floats sums) { return sums; });
  }
  if constexpr (Width > 2) {
    if (column < size) accumulate_values<Element, TileRows, Width / 2>(block, slice, keys, weights, states, column);
  }
}

}  // namespace headrace::HEADRACE_ISA
