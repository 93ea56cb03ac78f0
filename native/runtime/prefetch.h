// Lets a thread that waits between parallel loops prefetch the start of its share of the next matmul's weights.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/common.h"

namespace headrace {

// The weights that the next matmul reads, in the order of its tasks. Each part of the matrix is read as two contiguous
// halves, called strips (see kernels/matmul.h). The weights may have been freed since, but prefetching an invalid
// address is harmless.
struct PrefetchHint {
  struct Strips {
    std::uintptr_t first, second;  // the two strips are read side by side
    Index bytes;                   // the size of each strip
  };

  static constexpr int kMaxStrips = 3;
  Strips strips[kMaxStrips] = {};
};

// Tracks one thread's progress through its share of a hint.
class Prefetcher {
 public:
  Prefetcher(int thread, int threads) : thread_(thread), threads_(threads) {}

  void set_hint(const PrefetchHint& hint) {
    if (hint.strips[0].first == hint_.strips[0].first) return;
    hint_ = hint;
    Index total = 0;
    for (const PrefetchHint::Strips& strips : hint.strips) total += strips.bytes;
    at_ = total * thread_ / threads_;
    end_ = at_ + std::min(total / threads_, kMaxBytes);
  }

  // Prefetches a few cache lines: about as many as memory delivers during one iteration of a waiting thread's spin
  // loop. Asking for more would not help, because a processor drops the prefetches that it has no room for.
  void prefetch_some() {
    if (at_ >= end_) return;
    const PrefetchHint::Strips* strips = hint_.strips;
    Index offset = at_;
    while (offset >= strips->bytes) offset -= (strips++)->bytes;
    for (Index line = offset; line < offset + kBytesPerCall; line += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(strips->first + line), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(strips->second + line), 0, 2);
    }
    at_ += kBytesPerCall;
  }

 private:
  static constexpr Index kLine = 64, kBytesPerCall = 6 * kLine;
  // A thread prefetches at most this much of each strip, so that both stay in the level 2 cache.
  static constexpr Index kMaxBytes = 128 << 10;

  int thread_, threads_;
  PrefetchHint hint_;
  Index at_ = 0, end_ = 0;
};

}  // namespace headrace
