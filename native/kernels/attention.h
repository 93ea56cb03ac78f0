// What the kernels that write and read KV are given.
#pragma once

#include "kernels/basics.h"

namespace headrace {

constexpr Index kPageTokens = 16;
constexpr Index kKeyBlock = 128;  // softmax state is carried across multiples of this position

struct Heads {
  Index query, kv, size;
};

// A page holds, for one layer and KV head, its keys as [size][kPageTokens] and then its values as [kPageTokens][size].
struct RopeTask {
  const float* qkv;
  const float* turns;  // size / 2 cosines, then the sines
  Heads heads;
  Norm query_norm, key_norm;
  float* queries;
  Half* page;         // of the first KV head
  Index head_stride;  // to the next head's page
  Index slot;
  float* scratch;  // one head
};

struct Query {
  const Index* pages;  // where each page of its sequence starts, from `AttentionTask::kv`
  Index position;
  Index row;
};

// All the query heads of one KV head, for a few tokens. Neighbours that have pages in common read them together.
struct AttentionTask {
  const Query* queries;
  Index count;
  Index group, size;
  float scale;
  const Half* kv;
  Rows input, output;  // from the group's first column
  float* scratch;      // count * group * 2 * (size + kSlack)
};

}  // namespace headrace
