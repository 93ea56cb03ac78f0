// The arguments of the sparse attention kernels.
#pragma once

#include "kernels/attention.h"

namespace headrace {

// Sparse attention stores each token's key contiguously in a KV slot: this header, and then the key's int16 elements.
// The two scales mean the same as in `PageScales` (attention.h).
struct SlotScales {
  float key, value;
};

constexpr Index kIndexHeadMultiple = 4 * kMaxLanes;

// Scores a range of index keys against one token's index heads.
struct IndexTask {
  const float* queries;
  const float* weights;  // the weight of each index head
  Index heads, size;
  const std::byte* slots;  // the slots of page 0
  Index slot_bytes, page_stride;
  const Index* pages;
  Index first, end;  // the range of positions to score
  float* scores;     // the output, indexed by position
  float* scratch;    // room for (size / 2 + 1) * round_up(heads, kIndexHeadMultiple) + size + kPadding floats
};

}  // namespace headrace
