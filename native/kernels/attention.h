// The KV page layout, and the arguments of the kernels that write and read the KV cache.
#pragma once

#include "kernels/types.h"

namespace headrace {

constexpr Index kPageTokens = 16;
// The softmax is computed separately for each block of this many keys.
constexpr Index kKeyBlock = 256;
constexpr int kAttentionTileRows = 6;  // the maximum number of rows in a tile

// The attention heads of one layer.
struct HeadShape {
  Index query, kv, size;  // the number of query heads, the number of KV heads, and the elements in a head
  Index latent;           // for latent attention (MLA), a value is the first `latent` elements of its key; otherwise 0
};

// A KV page holds kPageTokens tokens of one layer and KV head. Each key and each value is 8- or 16-bit integers times
// one scale. The keys are [size / 2][kPageTokens][2], followed by the values as [kPageTokens / 2][size][2], so that the
// two elements which a lane multiplies and adds in one instruction are adjacent.
//
// A latent head's page holds only keys. Their latent elements use the value scale, and the rest use the key scale.
struct PageScales {
  float keys[kPageTokens];  // NaN if the key or the value was not finite
  // Always finite, because attention masks a stale KV slot by giving it a weight of zero, and 0 * NaN would be NaN.
  float values[kPageTokens];
};

// Scales are stored separately, so that KV pages align with OS pages, at whose boundaries hardware prefetching stops.
struct KvPages {
  std::byte* data;
  PageScales* scales;
  Index page_bytes;
  bool int8;
};

// The arguments for applying RoPE to one token and storing its KV.
struct RopeTask {
  const float* input;    // the queries before RoPE
  const float* keys;     // the keys, followed by the values unless the head is latent
  const float* cos_sin;  // `pairs` cosines, then `pairs` sines
  Index pairs;           // the number of element pairs that RoPE rotates in a head
  HeadShape heads;
  Norm query_norm, key_norm, value_norm;
  float* queries;  // the output: the queries after RoPE
  KvPages kv;
  Index page;         // the first KV head's page
  Index head_stride;  // the distance to the next KV head's page
  Index slot;         // the token's offset within its page
  float* scratch;     // room for 3 * (heads.size + kPadding) floats
};

// One token that attends to the KV cache.
struct Query {
  const Index* pages;  // the index in `AttentionTask::kv` of each page of the query's sequence
  Index position;
  Index row;  // the token's row in the input and the output
  // With an answer window, a token attends to its whole prompt but only to the latest generated tokens. The gap is the
  // range of earlier positions that the token does not attend to, because they have left its answer window. The pages
  // of those positions may hold anything.
  Index gap_first = 0, gap_end = 0;
  // The number of later positions that the token also attends to. A sliding window still counts back from `position`.
  Index lookahead = 0;
};

// An attention state is the partial result of one query head over some of its keys (see `AttentionState` in
// attention_block.h). In memory it is a header of this many floats, followed by the partial output.
constexpr Index kStateHeader = kMaxLanes;
// A latent head's values are transposed four columns at a time, so each key needs room for two extra elements.
constexpr Index kTransposePadding = 2;  // int16 elements

// Attention of a few tokens, for all query heads of one KV head. Adjacent queries with common pages share reads.
struct AttentionTask {
  const Query* queries;
  Index count;                     // the number of queries
  Index group_size, size, latent;  // the query heads for each KV head; `size` and `latent` are as in `HeadShape`
  Index window;                    // a query attends to at most this many keys up to and including its own
  bool has_gaps;
  float scale;
  float cap;           // the soft cap on scores, or 0 for none
  const float* sinks;  // the attention sink of each query head, or null
  // A relative position bias, with a row for each query head, or null `data`. Element d of a row is added to the score
  // of the key that is d positions after its query, where d may be negative.
  Rows bias;
  KvPages kv;
  Rows input, output;               // the queries and the results, each starting at the task's first head
  Index state_size;                 // the floats in a state: kStateHeader, plus `size` rounded up to kPadding
  float* scratch;                   // room for 2 * max(count * group_size, 32) + kAttentionTileRows states
  std::int16_t* transposed_values;  // scratch for latent heads: kKeyBlock * (latent + kTransposePadding) elements

  // The task covers the blocks of kKeyBlock keys from `first_block` to `end_block`. With split-KV, several tasks divide
  // the blocks of the same queries between them. Instead of an output, each such task writes one state for each of its
  // blocks to `states`, which is laid out as [query][query head][block - base_block]. Merging the states gives the same
  // bits as a single task would.
  Index first_block, end_block, base_block;
  Rows states;  // the blocks' states; `data` is null unless the keys are split
};

}  // namespace headrace
