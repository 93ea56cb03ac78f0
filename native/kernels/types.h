// The types that all kernels use.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

using Index = std::ptrdiff_t;
using Half = std::uint16_t;  // the bits of a float16

constexpr Index kMaxLanes = 16;

// Every float array has room for this many elements past its end, so that kernels can work on whole vectors. The
// padding holds garbage, which only ever flows into other padding.
constexpr Index kPadding = 2 * kMaxLanes;

// A view of a row-major matrix, whose rows are `stride` floats apart.
struct Rows {
  float* data;
  Index stride;
};

struct Norm {
  const float* weight;  // null for no norm
  float eps;
};

}  // namespace headrace
