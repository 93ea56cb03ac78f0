// The operations that write and read KV.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

// The floats that each thread needs.
Index attention_scratch(Heads heads);

// The cosines and sines of each token's position, which all layers share.
struct Turns {
  VectorRef frequencies;
  float scale;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct RopeStore {
  BufferRef qkv, turns;
  Index layer;
  NormWeights query_norm, key_norm;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct Attention {
  BufferRef queries;
  Index layer;
  float scale;
  bool two_way;  // a token sees to the end of its segment
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
