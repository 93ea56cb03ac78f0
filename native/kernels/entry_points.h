// Declares one instruction set's kernels. `Kernels` in kernels.h documents them.
#pragma once

#include "kernels/kernels.h"

namespace headrace::HEADRACE_ISA {

MatmulConfig matmul_config(Format format);
void prepare(const PrepareTask& task);
void matmul(const MatmulTask& task);
void widen(Format format, const std::byte* values, Index count, float* output);
void quantize(const QuantizeTask& task);
void unpack_row(Format format, Superblocks superblocks, const std::byte* panel, Index lane, Index count, float* output);
void rms_norm(const float* input, Index width, Norm norm, const float* addend, float* output);
float sum_of_squares(const float* input, Index width);
void normalize(const float* input, Index width, float mean_square, Norm norm, float* output);
void layer_norm(const float* input, Index width, Norm norm, const float* bias, float* output);
void activate(const float* input, Index width, UngatedActivation activation, float* output);
void apply_gate(const float* input, Index width, Broadcast gate, UngatedActivation activation, float* output);
void scale_add(const float* input, Index width, Broadcast scale, const float* addend, float* output);
void clamp_row(const float* input, Index width, float low, float high, float* output);
void soft_cap(float* values, Index count, float cap);
void rope_store(const RopeTask& task);
void latent_store(const RopeTask& task);
void attention(const AttentionTask& task);
void merge_attention(const AttentionTask& task);
void sparse_rope_store(const RopeTask& task, std::byte* slot);
void score_index(const IndexTask& task);
void convolve(const ConvTask& task);
void scan(const ScanTask& task);
void gated_norm(const GateTask& task);
MaxLogit max_logit(const float* logits, Index count);
Index find_in_range(const float* values, Index from, Index count, float floor, float ceiling);
void apply_mask(float* logits, Index count, const char* allowed);
double exp_weights(const float* logits, Index count, float max_logit, float inv_temperature, float* weights);
double sum_at_least(const float* weights, Index count, float floor);

extern const Kernels kKernels;

}  // namespace headrace::HEADRACE_ISA
