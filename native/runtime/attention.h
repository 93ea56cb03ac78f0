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
  VectorRef frequencies;  // the frequency of each pair; with longrope, the short ones and then the long ones
  float scale;
  std::vector<Index> axes;  // the M-RoPE axis of each pair, or empty
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Applies the norms and RoPE, stores the keys and values, and outputs the queries.
struct RopeStore {
  BufferRef input;  // queries, and then keys and values
  BufferRef key;    // the key of a latent head, whose `input` holds only queries; otherwise null
  BufferRef cos_sin;
  KvLayer layer;
  NormWeights query_norm, key_norm, value_norm;
  // This is set for a layer that reads another layer's KV. The input then holds only queries, which may be logits
  // rows, and nothing is stored.
  bool queries_only;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// How a text encoder's attention depends on the distance between a query and a key.
struct DistanceRule {
  Index max_distance = 0;  // the farthest key that a token attends to on either side, or 0 for no limit
  VectorRef bias;          // [buckets][query heads], added to the scores; or null
  // The bucket of each offset of a key from its query, with offset 0 in the middle. The ends serve all farther keys.
  std::vector<Index> buckets;
};

// Paged attention over the KV that a `RopeStore` has written.
struct Attention {
  BufferRef queries;
  KvLayer layer;
  float scale;
  float cap;        // the soft cap on scores, or 0 for none
  VectorRef sinks;  // the attention sink of each query head, or null
  // A token attends to every position of its sequence below the next multiple of this number. 1 gives causal attention,
  // a diffusion model passes its block size, and a number above any sequence's length gives bidirectional attention.
  Index lookahead_block;
  bool bidirectional_images;  // whether a token also attends to the later tokens of its image
  DistanceRule distance;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
