#pragma once

#include "runtime/workspace.h"

namespace headrace {

// Computes what LoRA adapters add to `input` times `weight`. `slots` holds each row's LoRA slot.
//
// Returns a pointer for each row, to one value for each of the matrix's columns. The pointer is null if the row has no
// adapter for this matrix, and the whole vector is empty if no row has one. The values live in the workspace's scratch
// memory, so the next operation may overwrite them.
std::vector<const float*> lora_terms(const Workspace& workspace, const Matrix& weight, Rows input,
                                     std::span<const Index> slots);

}  // namespace headrace
