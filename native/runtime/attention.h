// The operations that write and read the KV cache.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

// Returns the number of floats of scratch that each thread needs.
Index attention_scratch(HeadShape heads);

// Runs one token's attention on one thread, over pages outside any pool. `input` and `output` start at the first of the
// `heads` query heads to compute.
void attend_one_token(const Workspace& workspace, HeadShape shape, KvPages kv, const Query& query, Index heads,
                      float scale, Rows input, Rows output, int thread);

// A layer's cache group, which selects its KV pool, and the layer's index in that pool.
struct KvLayer {
  Index group, index;
};

// Computes RoPE's cosines and sines for each token's position, once for all layers.
struct RopeCosSin {
  VectorRef frequencies;  // one for each pair; longrope's long frequencies follow its short ones
  float scale;
  std::vector<Index> axes;  // the M-RoPE axis of each pair, or empty
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Applies the norms and RoPE, stores the keys and values, and outputs the queries.
struct RopeStore {
  BufferRef input;  // queries, and then keys and values
  BufferRef key;    // only for latent heads, whose input holds only queries; otherwise null
  BufferRef cos_sin;
  KvLayer layer;
  NormWeights query_norm, key_norm;
  bool queries_only;  // for a layer that reads the KV of `layer`: the input holds only queries, and nothing is stored
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct Attention {
  BufferRef queries;
  KvLayer layer;
  float scale;
  float cap;              // 0 for no soft cap
  VectorRef sinks;        // or null
  Index lookahead_block;  // a token attends up to the next multiple of this in its sequence; 1 is causal
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
