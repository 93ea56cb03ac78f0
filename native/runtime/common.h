#pragma once

#include <stdexcept>
#include <string>

#include "kernels/kernels.h"

namespace headrace {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

// Both throw an exception that reaches Python as a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void require_below(Index value, Index limit, const char* what) {
  if (value < 0 || value >= limit) {
    throw std::invalid_argument(std::string(what) + " " + std::to_string(value) + " is outside [0, " +
                                std::to_string(limit) + ")");
  }
}

}  // namespace headrace
