#pragma once

#include "runtime/workspace.h"

namespace headrace {

// A matmul, fused with its bias, LoRA terms, gated activation and residual.
struct Linear {
  BufferRef input;
  MatrixRef weight;
  GatedActivation activation;
  VectorRef bias;      // the bias of each column, or null
  BufferRef residual;  // the rows to add, or null; they may be the output
  BufferRef output;

  void check(const Workspace&) const;
  void run(const Workspace&, const Step&) const;

  PrefetchHint prefetch_hint() const;

  // `check_inputs` and `run_rows` serve the LM head, whose output buffer has fewer rows than its input. `check_inputs`
  // skips the check of that buffer. `run_rows` reads `rows` rows from `first` on, and writes their results from row 0.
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
