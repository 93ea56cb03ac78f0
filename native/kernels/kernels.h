// What the runtime asks of an instruction set. A kernel runs on one thread, allocates nothing and checks nothing.
//
// The linker keeps one copy of each inline function, and it could be the one compiled for AVX-512. So these headers
// hold plain data only, and the kernels use nothing inline from outside their own namespace: no std::min, no <cmath>.
#pragma once

#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/sparse.h"

namespace headrace {

enum class Curve { kGelu, kGeluTanh, kQuickGelu, kTanh };

struct Peak {
  float value;
  bool sound;  // no NaN and no +inf
};

struct Kernels {
  const char* name;
  Index lanes;

  Arithmetic (*arithmetic)(Format);
  void (*prepare)(const PrepareTask&);
  void (*matmul)(const MatmulTask&);
  void (*widen)(Format, const std::byte* values, Index count, float* output);  // whole vectors of a checkpoint's row
  void (*quantize)(const QuantizeTask&);
  void (*unpack_row)(Format, const std::byte* panel, Index lane, Index count, float* output);

  void (*rms_norm)(const float* input, Index width, Norm, const float* addend,
                   float* output);  // the addend may be null
  void (*layer_norm)(const float* input, Index width, Norm, const float* bias, float* output);
  void (*activate)(const float* input, Index width, Curve, float* output);
  void (*soft_cap)(float* values, Index count, float cap);
  void (*rope_store)(const RopeTask&);
  void (*latent_store)(const RopeTask&);
  void (*attention)(const AttentionTask&);
  void (*merge_attention)(const AttentionTask&);
  void (*slot_store)(const RopeTask&, std::byte* slot);  // one KV head, which is only a key; no page is read
  void (*score_index)(const IndexTask&);                 // gives +inf for NaN

  Peak (*peak)(const float* logits, Index count);
  // The first index from `from` on whose value is at least `floor` and below `ceiling`, or `count`.
  Index (*find)(const float* values, Index from, Index count, float floor, float ceiling);
  // Sets to -inf each logit whose bit is clear. Reads up to a byte past the last one that it needs.
  void (*mask)(float* logits, Index count, const char* allowed);
  // Writes exp((logit - peak) * coldness), and returns the sum.
  double (*weigh)(const float* logits, Index count, float peak, float coldness, float* weights);
  // The sum of the weights that are at least `floor`.
  double (*mass_from)(const float* weights, Index count, float floor);
};

}  // namespace headrace
