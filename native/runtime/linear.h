#pragma once

#include "runtime/workspace.h"

namespace headrace {

struct Linear {
  BufferRef input;
  MatrixRef weight;
  GatedActivation activation;
  VectorRef bias;      // or null
  BufferRef residual;  // or null; may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;

  PrefetchHint prefetch_hint() const;

  // For an output buffer with fewer rows than the input: `run_rows` reads `rows` rows from `first` on, and writes them
  // from row 0.
  void check_inputs(const Workspace&) const;
  void run_rows(const Workspace&, const Step&, Index first, Index rows) const;
};

// A linear operation for each head: each part of the weight multiplies its own slice of the input.
struct HeadLinear {
  BufferRef input;
  MatrixRef weight;
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;
};

}  // namespace headrace
