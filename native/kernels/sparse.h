// What the kernels of sparse attention are given.
#pragma once

#include "kernels/attention.h"

namespace headrace {

// Begins a slot, which holds one token's key in one piece. Its 16-bit numbers follow. The units are as in `PageUnits`.
struct SlotUnits {
  float key, value;
};

constexpr Index kIndexHeadMultiple = 4 * kMaxLanes;

// One token's index heads against some of the index keys before it.
struct IndexTask {
  const float* queries;
  const float* weights;  // of the heads
  Index heads, size;
  const std::byte* slots;  // those of page 0
  Index slot_bytes, page_stride;
  const Index* pages;
  Index first, end;  // positions
  float* scores;     // by position
  float* scratch;    // (size / 2 + 1) * heads, with heads rounded up to kIndexHeadMultiple, and then size + kSlack
};

}  // namespace headrace
