// The operations that compute each element on its own, or that copy columns.
#pragma once

#include "runtime/workspace.h"

namespace headrace {

struct Activate {
  BufferRef input;
  UngatedActivation activation;
  BufferRef output;  // may be the input

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Outputs `activation(gate) * input`.
struct ApplyGate {
  BufferRef gate;  // as wide as the input, or a single column
  BufferRef input;
  UngatedActivation activation;
  BufferRef output;  // may be the input

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Outputs `input * scale + residual`.
struct ScaleAdd {
  BufferRef input;
  VectorRef scale;     // a value for each column, or a single one
  BufferRef residual;  // the rows to add, or null
  BufferRef output;    // may be the input or the residual

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct Clamp {
  BufferRef input;
  VectorRef bounds;  // the lower bound, then the upper bound
  BufferRef output;  // may be the input

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

// Copies as many columns as the output has, beginning at column `start` of the input.
struct SliceColumns {
  BufferRef input;
  Index start;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

struct ConcatColumns {
  std::vector<BufferRef> parts;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
