#include "kernels/entry_points.h"
#include "kernels/vector.h"

#define HEADRACE_QUOTE(name) #name
#define HEADRACE_NAME_OF(macro) HEADRACE_QUOTE(macro)

namespace headrace::HEADRACE_ISA {

constinit const Kernels kKernels = {
    .name = HEADRACE_NAME_OF(HEADRACE_ISA),
    .lanes = kLanes,
    .matmul_config = matmul_config,
    .prepare = prepare,
    .matmul = matmul,
    .widen = widen,
    .quantize = quantize,
    .unpack_row = unpack_row,
    .rms_norm = rms_norm,
    .sum_of_squares = sum_of_squares,
    .normalize = normalize,
    .layer_norm = layer_norm,
    .activate = activate,
    .apply_gate = apply_gate,
    .scale_add = scale_add,
    .clamp_row = clamp_row,
    .soft_cap = soft_cap,
    .rope_store = rope_store,
    .latent_store = latent_store,
    .attention = attention,
    .merge_attention = merge_attention,
    .sparse_rope_store = sparse_rope_store,
    .score_index = score_index,
    .convolve = convolve,
    .scan = scan,
    .gated_norm = gated_norm,
    .max_logit = max_logit,
    .find_in_range = find_in_range,
    .apply_mask = apply_mask,
    .exp_weights = exp_weights,
    .sum_at_least = sum_at_least,
};

}  // namespace headrace::HEADRACE_ISA
