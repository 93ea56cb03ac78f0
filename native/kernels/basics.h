// The types that all kernels use.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

using Index = std::ptrdiff_t;
using Half = std::uint16_t;  // the bits of a float16

constexpr Index kMaxLanes = 16;

// Every array of floats has room for this many past its end, so that a kernel need not stop in mid-vector.
// What lies there is junk, and only ever flows into other junk.
constexpr Index kSlack = 2 * kMaxLanes;

struct Rows {
  float* data;
  Index stride;
};

struct Norm {
  const float* weight;  // null for no norm
  float eps;
};

}  // namespace headrace
