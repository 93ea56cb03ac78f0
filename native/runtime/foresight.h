// Lets a thread that waits for another loop fetch the start of its share of the next weights.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/common.h"

namespace headrace {

// What the next matmul will read, in the order of its tasks. These are only addresses, and may outlive the memory.
struct Foresight {
  struct Strips {
    std::uintptr_t first, second;  // read side by side
    Index bytes;                   // of each
  };

  static constexpr int kMostStrips = 3;
  Strips strips[kMostStrips] = {};
};

// One thread's progress through its share.
class Fetcher {
 public:
  Fetcher(int thread, int threads) : thread_(thread), threads_(threads) {}

  void follow(const Foresight& foresight) {
    if (foresight.strips[0].first == foresight_.strips[0].first) return;
    foresight_ = foresight;
    Index total = 0;
    for (const Foresight::Strips& strips : foresight.strips) total += strips.bytes;
    at_ = total * thread_ / threads_;
    end_ = at_ + std::min(total / threads_, kMostBytes);
  }

  // About as much as memory delivers during one pause. A processor drops the requests that it has no room for.
  void fetch_some() {
    if (at_ >= end_) return;
    const Foresight::Strips* strips = foresight_.strips;
    Index offset = at_;
    while (offset >= strips->bytes) offset -= (strips++)->bytes;
    for (Index line = offset; line < offset + kBytesAtOnce; line += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(strips->first + line), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(strips->second + line), 0, 2);
    }
    at_ += kBytesAtOnce;
  }

 private:
  static constexpr Index kLine = 64, kBytesAtOnce = 6 * kLine;
  static constexpr Index kMostBytes = 128 << 10;  // of each strip; both stay in the level 2 cache

  int thread_, threads_;
  Foresight foresight_;
  Index at_ = 0, end_ = 0;
};

}  // namespace headrace
