// How each weight format widens. A line is one step along a panel's depth: two vectors of columns.
#pragma once

#include "kernels/vector.h"

namespace headrace::HEADRACE_ISA {

struct Bfloat16 {
  static constexpr Index kLineBytes = 2 * kLanes * 2;
  static HEADRACE_INLINE Floats widen(const std::byte* line, int vector) {
    const Bits pairs = Bits(load(line));
    return Floats(vector == 0 ? pairs << 16 : pairs & 0xFFFF0000u);
  }
};

struct Float16 {
  static constexpr Index kLineBytes = 2 * kLanes * 2;
  static HEADRACE_INLINE Floats widen(const std::byte* line, int vector) {
    return load_halves(reinterpret_cast<const Half*>(line) + vector * kLanes);
  }
};

struct Float32 {
  static constexpr Index kLineBytes = 2 * kLanes * 4;
  static HEADRACE_INLINE Floats widen(const std::byte* line, int vector) {
    return load(line + vector * sizeof(Floats));
  }
};

template <class Body>
HEADRACE_INLINE void with_format(Format format, Body body) {
  switch (format) {
    case Format::kBfloat16:
      return body(Bfloat16{});
    case Format::kFloat16:
      return body(Float16{});
    case Format::kFloat32:
      return body(Float32{});
  }
}

}  // namespace headrace::HEADRACE_ISA
