// One instruction set's kernels, as `Kernels` describes them.
#pragma once

#include "kernels/kernels.h"

namespace headrace::HEADRACE_ISA {

Arithmetic arithmetic(Format format);
void prepare(const PrepareTask& task);
void matmul(const MatmulTask& task);
void widen(Format format, const std::byte* values, Index count, float* output);
void quantize(const QuantizeTask& task);
void unpack_row(Format format, const std::byte* panel, Index lane, Index count, float* output);
void rms_norm(const float* input, Index width, Norm norm, const float* addend, float* output);
void layer_norm(const float* input, Index width, Norm norm, const float* bias, float* output);
void activate(const float* input, Index width, Curve curve, float* output);
void soft_cap(float* values, Index count, float cap);
void rope_store(const RopeTask& task);
void latent_store(const RopeTask& task);
void attention(const AttentionTask& task);
void merge_attention(const AttentionTask& task);
void slot_store(const RopeTask& task, std::byte* slot);
void score_index(const IndexTask& task);
Peak peak(const float* logits, Index count);
Index find(const float* values, Index from, Index count, float floor, float ceiling);
void mask(float* logits, Index count, const char* allowed);
double weigh(const float* logits, Index count, float peak, float coldness, float* weights);
double mass_from(const float* weights, Index count, float floor);

extern const Kernels kKernels;

}  // namespace headrace::HEADRACE_ISA
