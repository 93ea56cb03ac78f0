#pragma once

#include "runtime/workspace.h"

namespace headrace {

// Computes what LoRA adapters add to `input` times `weight`. Returns, for each row, null or a value for each of the
// matrix's columns, or an empty vector if no row's adapter applies to this matrix. The values are valid until the next
// call.
std::vector<const float*> lora_terms(const Workspace& workspace, const Matrix& weight, Rows input,
                                     std::span<const Index> slots);

}  // namespace headrace
