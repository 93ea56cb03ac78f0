#pragma once

#include "runtime/workspace.h"

namespace headrace {

// What adapters add to `input` times `weight`: for each row, null or a value for each of the matrix's columns.
// Empty if no row's slot adapts this matrix. The values last until the next call.
std::vector<const float*> low_rank_addends(const Workspace& space, const Matrix& weight, Rows input,
                                           std::span<const Index> slots);

}  // namespace headrace
