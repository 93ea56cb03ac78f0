// What the runtime asks of an instruction set. A kernel runs on one thread, allocates nothing and checks nothing.
//
// The linker keeps one copy of each inline function, and it could be the one compiled for AVX-512. So these headers
// hold plain data only, and the kernels use nothing inline from outside their own namespace: no std::min, no <cmath>.
#pragma once

#include "kernels/attention.h"

namespace headrace {

enum class Format { kBfloat16, kFloat16, kFloat32 };
enum class Activation { kNone, kSilu };
enum class Curve { kGelu, kTanh };

// Weights, two vectors of columns at a time: [panel][depth][2 * lanes]. A gated matrix has a vector of gate columns,
// then their up columns. In bfloat16 the two vectors are interleaved, so that widening is a shift and a mask.
struct Panels {
  const std::byte* data;
  Format format;
  Index depth;
};

struct MatmulTask {
  Rows input;
  Index rows;
  Panels weights;
  Index first_panel, panel_count;
  Activation activation;  // any but kNone means a gated matrix
  Index outputs;          // of the whole matrix
  const float* bias;      // or null
  Rows residual;          // or null data; may be the output
  Rows output;
};

struct Peak {
  float value;
  bool sound;  // no NaN and no +inf
};

struct Kernels {
  const char* name;
  Index lanes;
  Index tile_rows;  // a matmul is fastest on a multiple of this

  void (*matmul)(const MatmulTask&);
  void (*unpack_row)(const Panels&, Index row, float* output);
  void (*rms_norm)(const float* input, Index width, Norm, float* output);
  void (*layer_norm)(const float* input, Index width, Norm, const float* bias, float* output);
  void (*activate)(const float* input, Index width, Curve, float* output);
  void (*rope_store)(const RopeTask&);
  void (*attention)(const AttentionTask&);

  Peak (*peak)(const float* logits, Index count);
  // The first index from `from` on whose value is at least `floor`, or `count`.
  Index (*find)(const float* values, Index from, Index count, float floor);
  // Writes exp((logit - peak) * coldness), and returns the sum.
  double (*weigh)(const float* logits, Index count, float peak, float coldness, float* weights);
};

}  // namespace headrace
