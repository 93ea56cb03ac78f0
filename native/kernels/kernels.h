// The kernels that each instruction set provides. A kernel runs on one thread, allocates nothing and checks nothing.
//
// The kernels are compiled once for each instruction set, each time in a different namespace. The linker keeps only one
// copy of an inline function, and might keep the copy compiled for AVX-512, which would crash an older processor. This
// header and the headers that it includes therefore hold only plain data, and kernels call no inline function from
// outside their own namespace: no std::min, and nothing from <cmath>.
#pragma once

#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/recurrent.h"
#include "kernels/sparse.h"

namespace headrace {

enum class UngatedActivation { kGelu, kGeluTanh, kQuickGelu, kTanh, kSigmoid, kSilu, kRelu2, kIdentity };

// An operand that has a value for each column of a row, or one value for all of them.
struct Broadcast {
  const float* values;
  bool is_scalar;
};

struct MaxLogit {
  float value;
  bool valid;  // false if any logit is NaN or +inf
};

// One instruction set's kernels. A `Device` chooses one such table when it is created.
struct Kernels {
  const char* name;
  Index lanes;

  MatmulConfig (*matmul_config)(Format);
  // Converts a tile of activation rows to the format that `matmul` reads.
  void (*prepare)(const PrepareTask&);
  void (*matmul)(const MatmulTask&);
  // Converts a row of a checkpoint to float32, in whole vectors.
  void (*widen)(Format, const std::byte* values, Index count, float* output);
  void (*quantize)(const QuantizeTask&);
  // Converts the packed weights of one output, which are lane `lane` of `panel`, to float32.
  void (*unpack_row)(Format, Superblocks, const std::byte* panel, Index lane, Index count, float* output);

  // Writes the normalized row plus `addend`, which may be null.
  void (*rms_norm)(const float* input, Index width, Norm, const float* addend, float* output);
  // The two halves of `rms_norm`, for part of a row. `normalize` writes exactly `width` elements.
  float (*sum_of_squares)(const float* input, Index width);
  void (*normalize)(const float* input, Index width, float mean_square, Norm, float* output);
  void (*layer_norm)(const float* input, Index width, Norm, const float* bias, float* output);
  void (*activate)(const float* input, Index width, UngatedActivation, float* output);
  void (*apply_gate)(const float* input, Index width, Broadcast gate, UngatedActivation, float* output);
  // Writes `input * scale + addend`. `addend` may be null.
  void (*scale_add)(const float* input, Index width, Broadcast scale, const float* addend, float* output);
  void (*clamp_row)(const float* input, Index width, float low, float high, float* output);
  void (*soft_cap)(float* values, Index count, float cap);
  // Applies RoPE to a token's queries and keys, and stores its KV. `latent_store` does the same for latent heads.
  void (*rope_store)(const RopeTask&);
  void (*latent_store)(const RopeTask&);
  void (*attention)(const AttentionTask&);
  // Merges the states that `attention` wrote with split-KV, and writes the output.
  void (*merge_attention)(const AttentionTask&);
  // Applies RoPE like `latent_store`, but stores the key contiguously in `slot` instead of in a KV page.
  void (*sparse_rope_store)(const RopeTask&, std::byte* slot);
  // Computes the indexer's scores. A score that would be NaN is written as +inf.
  void (*score_index)(const IndexTask&);
  // The three stages of a recurrent layer.
  void (*convolve)(const ConvTask&);
  void (*scan)(const ScanTask&);
  void (*gated_norm)(const GateTask&);

  MaxLogit (*max_logit)(const float* logits, Index count);
  // Returns the first index from `from` on whose value is in [floor, ceiling), or `count` if there is none.
  Index (*find_in_range)(const float* values, Index from, Index count, float floor, float ceiling);
  // Sets each logit whose bit in `allowed` is clear to -inf. May read one byte past the last bit that it needs.
  void (*apply_mask)(float* logits, Index count, const char* allowed);
  // Writes the weights exp((logit - max_logit) * inv_temperature), and returns their sum.
  double (*exp_weights)(const float* logits, Index count, float max_logit, float inv_temperature, float* weights);
  // Returns the sum of the weights that are at least `floor`.
  double (*sum_at_least)(const float* weights, Index count, float floor);
};

}  // namespace headrace
