#include "kernels/entries.h"
#include "kernels/vector.h"

#define HEADRACE_QUOTE(name) #name
#define HEADRACE_NAME_OF(macro) HEADRACE_QUOTE(macro)

namespace headrace::HEADRACE_ISA {

constinit const Kernels kKernels = {
    .name = HEADRACE_NAME_OF(HEADRACE_ISA),
    .lanes = kLanes,
    .arithmetic = arithmetic,
    .prepare = prepare,
    .matmul = matmul,
    .widen = widen,
    .quantize = quantize,
    .unpack_row = unpack_row,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .activate = activate,
    .soft_cap = soft_cap,
    .rope_store = rope_store,
    .latent_store = latent_store,
    .attention = attention,
    .merge_attention = merge_attention,
    .slot_store = slot_store,
    .score_index = score_index,
    .peak = peak,
    .find = find,
    .mask = mask,
    .weigh = weigh,
    .mass_from = mass_from,
};

}  // namespace headrace::HEADRACE_ISA
