// The operations that write and read a `SparseKv`.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

// Rotates a token's queries and its key, and stores the key. It is a latent key if it has a norm, and else an index
// key.
struct SlotStore {
  BufferRef queries, key, turns;
  Index layer;
  NormWeights norm;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Gathers the keys that a token's index heads choose into pages of its own, in the order of their positions, and
// attends to those. Where a key was found therefore changes no bit.
struct SparseAttention {
  BufferRef index_queries, index_weights, queries;
  Index layer;
  float scale;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
