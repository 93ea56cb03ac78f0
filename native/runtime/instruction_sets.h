#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace headrace {

// Returns the kernels that this processor can run, best first.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(std::string_view name);

}  // namespace headrace
