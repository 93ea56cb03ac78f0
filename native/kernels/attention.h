// What the kernels that write and read KV are given.
#pragma once

#include "kernels/basics.h"

namespace headrace {

constexpr Index kPageTokens = 16;
constexpr Index kKeyBlock = 256;   // each block of this many positions has a softmax of its own
constexpr int kAttendingRows = 6;  // in one tile

struct Heads {
  Index query, kv, size;
  Index latent;  // if not 0, a value is this many first numbers of its key
};

// A page holds one layer and KV head of its tokens. Each key and value is whole numbers, of 8 or 16 bits, times a unit.
// Its keys are [size / 2][kPageTokens][2], and then its values [kPageTokens / 2][size][2]: the two numbers that a lane
// multiplies and adds at once are neighbours.
//
// A latent head's page holds only keys. Their latent numbers have the unit of the value, and the rest that of the key.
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
  const float* input;  // the queries
  const float* keys;   // and then the values, unless the head is latent
  const float* turns;  // `pairs` cosines, then the sines
  Index pairs;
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
  Index gap_first = 0, gap_end = 0;  // positions before its own that it does not see, whose pages may be any
};

// A summary is what one query head has found among some keys: this many floats, and then one for each of a head's.
constexpr Index kSummaryHeader = kMaxLanes;
constexpr Index kTurnedPadding = 2;  // see `AttentionTask::turned`

// All the query heads of one KV head, for a few tokens. Neighbours that have pages in common read them together.
struct AttentionTask {
  const Query* queries;
  Index count;
  Index group, size, latent;
  Index window;  // how many keys a query sees at most, its own included
  bool has_gaps;
  float scale;
  float cap;           // or 0
  const float* sinks;  // for each head of the group, or null
  KvPages kv;
  Rows input, output;    // from the group's first column
  Index summary_size;    // with the head rounded up to a multiple of kSlack
  float* scratch;        // 2 * max(count * group, 32) + kAttendingRows summaries
  std::int16_t* turned;  // for latent heads, kKeyBlock * (latent + kTurnedPadding) numbers of scratch

  // Tasks can divide the keys between them. Each then writes no output, but a summary for each of its blocks, as
  // [query][head of the group][block - base_block]. Merging those gives the same bits as one task would.
  Index first_block, end_block, base_block;
  Rows summaries;  // or null data
};

}  // namespace headrace
