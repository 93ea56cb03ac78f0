// The operations that write and read a `SparseKv`.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

// Applies RoPE to a token's queries and key, and stores the key. A layer uses this operation twice: with a `norm` for
// attention's latent (MLA) key, and without one for the indexer's key.
struct SparseRopeStore {
  BufferRef queries, key, cos_sin;
  Index layer;
  NormWeights norm;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Attention over only the top_k keys that the indexer scores highest for each token. The selected keys are copied into
// temporary KV pages in the order of their positions, so the result is the same wherever a key was stored.
struct SparseAttention {
  BufferRef index_queries, index_weights, queries;
  Index layer;
  float scale;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
