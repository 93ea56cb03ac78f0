#include "runtime/query_key.h"

#include <cmath>

namespace headrace {

void QkNorm::check(const Workspace& workspace) const {
  require(query_norm.weight && key_norm.weight, "a norm needs its weight");
  require(query_norm.weight->size() + key_norm.weight->size() <= input->width(),
          "the norms are wider than their input");
  require_shape(workspace, *input, RowKind::kTokens, output->width());
  require_shape(workspace, *output, RowKind::kTokens, input->width());
}

void QkNorm::run(const Workspace& workspace, const Step& step) const {
  const Kernels& kernels = workspace.device->kernels;
  const Index rows = step.rows(RowKind::kTokens), queries = query_norm.weight->size(), keys = key_norm.weight->size();
  const Index count = std::max<Index>(1, 2 * rows);
  float* means = workspace.intermediates.reserve<float>(count);  // [rows][2]
  for_each_row(workspace, rows, kCheapRowsPerTask, [&](Index row, int) {
    means[2 * row] = kernels.sum_of_squares(input->row(row), queries) * query_factor;
    means[2 * row + 1] = kernels.sum_of_squares(input->row(row) + queries, keys) * key_factor;
  });
  if (reduce) reduce(std::span(means, count));
  for_each_row(workspace, rows, kCheapRowsPerTask, [&](Index row, int) {
    const float* from = input->row(row);
    float* to = output->row(row);
    kernels.normalize(from, queries, means[2 * row], query_norm.view(), to);
    kernels.normalize(from + queries, keys, means[2 * row + 1], key_norm.view(), to + queries);
    if (from != to) std::copy(from + queries + keys, from + input->width(), to + queries + keys);
  });
}

void ScaleByPosition::check(const Workspace& workspace) const {
  require(period > 0, "a position scale's period must be positive");
  require_shape(workspace, *input, RowKind::kTokens, output->width());
  require_shape(workspace, *output, RowKind::kTokens, input->width());
}

void ScaleByPosition::run(const Workspace& workspace, const Step& step) const {
  for_each_row(workspace, step.rows(RowKind::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    const float scale = 1 + beta * std::log1p(static_cast<float>(step.token(row).position / period));
    workspace.device->kernels.scale_add(input->row(row), input->width(), {&scale, true}, nullptr, output->row(row));
  });
}

}  // namespace headrace
