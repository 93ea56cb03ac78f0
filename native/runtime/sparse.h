// The operations that write and read a `SparseKv`.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

// Applies RoPE to a token's queries and key, and stores the key: as a latent key if there is a norm, otherwise as an
// index key.
struct SparseRopeStore {
  BufferRef queries, key, cos_sin;
  Index layer;
  NormWeights norm;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Gathers the keys that a token's index heads select into temporary pages, in position order, and attends to those. The
// result is therefore the same wherever a key was stored.
struct SparseAttention {
  BufferRef index_queries, index_weights, queries;
  Index layer;
  float scale;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
