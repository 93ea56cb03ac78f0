#pragma once

#include "runtime/memory.h"
#include "runtime/step.h"

namespace headrace {

// Returns a row stride in floats. It is an odd number of cache lines, so that rows do not compete for one cache set.
constexpr Index padded_stride(Index width) { return (ceil_div(width + kPadding, 16) | 1) * 16; }

// Memory for an activation: rows of floats, each followed by the padding that kernels rely on.
class Buffer {
 public:
  Buffer(Index capacity, Index width, RowKind row_kind)
      : capacity_(capacity), width_(width), row_kind_(row_kind), memory_(checked_bytes()) {}

  Index capacity() const { return capacity_; }
  Index width() const { return width_; }
  RowKind row_kind() const { return row_kind_; }

  float* row(Index index) const { return memory_.as<float>() + index * stride(); }
  Rows from(Index first_row, Index column = 0) const { return {row(first_row) + column, stride()}; }

 private:
  Index stride() const { return padded_stride(width_); }

  Index checked_bytes() const {
    require(capacity_ > 0 && width_ > 0 && 1.0 * capacity_ * width_ < 0x1p50, "a buffer's size is out of range");
    return capacity_ * stride() * sizeof(float);
  }

  Index capacity_, width_;
  RowKind row_kind_;
  Mapping memory_;
};

}  // namespace headrace
