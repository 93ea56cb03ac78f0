// The operations that write and read KV.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

// The floats that each thread needs.
Index attention_scratch(Heads heads);

// One token's attention, on one thread, over pages that belong to no pool. The rows begin at the first of its `heads`.
void attend_alone(const Workspace& space, KvPages kv, const Query& query, Index heads, float scale, Rows input,
                  Rows output, int thread);

// Where a layer's KV is.
struct KvLayer {
  Index group, index;
};

// The cosines and sines of each token's position, which all layers share.
struct Turns {
  VectorRef frequencies;  // one for each pair; longrope's long frequencies follow its short ones
  float scale;
  std::vector<Index> axes;  // for each pair, or none
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct RopeStore {
  BufferRef input;  // queries, and then keys and values
  BufferRef key;    // null, but for latent heads, whose input holds only queries
  BufferRef turns;
  KvLayer layer;
  NormWeights query_norm, key_norm;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct Attention {
  BufferRef queries;
  KvLayer layer;
  float scale;
  float cap;        // or 0
  VectorRef sinks;  // or null
  Index reach;      // a token sees up to the next multiple of this, within its segment; 1 is causal
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
