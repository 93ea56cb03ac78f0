#pragma once

#include "runtime/workspace.h"

namespace headrace {

struct Linear {
  BufferRef input;
  MatrixRef weight;
  Activation activation;
  VectorRef bias;      // or null
  BufferRef residual;  // or null; may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;

  Foresight foresight() const;

  // For an output that holds only some rows: `run_rows` reads `rows` rows from `first` on, and writes them at its top.
  void check_inputs(const Workspace&) const;
  void run_rows(const Workspace&, const Step&, Index first, Index rows) const;
};

// Each band of the weight is a head, which multiplies its own run of the input.
struct HeadLinear {
  BufferRef input;
  MatrixRef weight;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
