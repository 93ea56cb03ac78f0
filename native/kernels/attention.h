// What the kernels that write and read KV are given.
#pragma once

#include "kernels/basics.h"

namespace headrace {

constexpr Index kPageTokens = 16;
constexpr Index kKeyBlock = 256;   // each block of this many positions has a softmax of its own
constexpr int kAttendingRows = 6;  // in one tile

struct Heads {
  Index query, kv, size;
};

// A page holds one layer and KV head of its tokens. Each key and value is whole numbers, of 8 or 16 bits, times a unit.
// Its keys are [size / 2][kPageTokens][2], and then its values [kPageTokens / 2][size][2]: the two numbers that a lane
// multiplies and adds at once are neighbours.
struct PageUnits {
  float keys[kPageTokens];    // NaN if the key or the value was not finite
  float values[kPageTokens];  // always finite, so that a weight of zero hides a leftover
};

// The units lie apart, so that pages line up with the system's, whose edges stop the processor's own prefetching.
struct KvPages {
  std::byte* numbers;
  PageUnits* units;
  Index page_bytes;
  bool int8;
};

struct RopeTask {
  const float* qkv;
  const float* turns;  // size / 2 cosines, then the sines
  Heads heads;
  Norm query_norm, key_norm;
  float* queries;
  KvPages kv;
  Index page;         // of the first KV head
  Index head_stride;  // to the next head's page
  Index slot;
  float* scratch;  // 2 * (size + kSlack)
};

struct Query {
  const Index* pages;  // where each page of its sequence is in `AttentionTask::kv`
  Index position;
  Index row;
};

// A summary is what one query head has found among some keys: this many floats, and then one for each of a head's.
constexpr Index kSummaryHeader = kMaxLanes;

// All the query heads of one KV head, for a few tokens. Neighbours that have pages in common read them together.
struct AttentionTask {
  const Query* queries;
  Index count;
  Index group, size;
  float scale;
  KvPages kv;
  Rows input, output;  // from the group's first column
  Index summary_size;  // with the head rounded up to a multiple of kSlack
  float* scratch;      // 2 * max(count * group, 32) + kAttendingRows summaries

  // Tasks can divide the keys between them. Each then writes no output, but a summary for each of its blocks, as
  // [query][head of the group][block]. Merging those gives the same bits as one task would.
  Index first_block, end_block;
  Rows summaries;  // or null data
};

}  // namespace headrace
