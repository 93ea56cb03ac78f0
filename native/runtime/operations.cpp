#include "runtime/operations.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace headrace {
namespace {

Index table_row(const Step& step, TokenProperty by, Index row) {
  return by == TokenProperty::kPosition ? step.token(row).position : step.token_types()[row];
}

}  // namespace

void Embed::check(const Workspace& space) const {
  if (table) require_packed(space, *table, false);
  require_shape(space, *output, Extent::kTokens, table ? table->inputs() : output->width());
}

void Embed::check(const Step& step) const {
  const auto given = std::ranges::count(step.given(), output->width(), std::ranges::ssize);
  const auto others = std::ranges::count(step.given(), 0, std::ranges::ssize);
  require(given + others == std::ssize(step.given()), "the given rows' width is not the model's");
  require(table || given == step.rows(Extent::kTokens), "this pass needs a given row for each token");
}

void Embed::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kTokens), 2, [&](Index row, int) {
    float* values = output->row(row);
    if (!step.given().empty() && !step.given()[row].empty()) return void(std::ranges::copy(step.given()[row], values));
    table->read_row(step.token_id(row), values);
    if (scale == 1) return;
    for (float& value : std::span(values, output->width())) value *= scale;
  });
}

void AddEmbedding::check(const Workspace& space) const {
  require_packed(space, *table, false);
  require_shape(space, *input, Extent::kTokens, table->inputs());
  require_shape(space, *output, Extent::kTokens, table->inputs());
  require(input != output, "adding an embedding cannot overwrite its input");
}

void AddEmbedding::check(const Step& step) const {
  const Index rows = step.rows(Extent::kTokens);
  const bool by_type = by == TokenProperty::kType;
  require(!by_type || std::ssize(step.token_types()) == rows, "a batch needs a type for each token");
  for (Index row = 0; row < rows; ++row) {
    require_below(table_row(step, by, row), table->outputs(), by_type ? "token type" : "position");
  }
}

void AddEmbedding::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    float* sum = output->row(row);
    table->read_row(table_row(step, by, row), sum);
    std::transform(sum, sum + output->width(), input->row(row), sum, std::plus());
  });
}

void RmsNorm::check(const Workspace& space) const {
  require(norm.weight != nullptr, "a norm needs its weight");
  require_shape(space, *input, output->extent(), norm.weight->size());
  require_shape(space, *output, input->extent(), norm.weight->size());
  if (residual) require_shape(space, *residual, input->extent(), input->width());
}

void RmsNorm::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(input->extent()), kCheapRowsPerTask, [&](Index row, int) {
    space.device->kernels.rms_norm(input->row(row), input->width(), norm.view(),
                                   residual ? residual->row(row) : nullptr, output->row(row));
  });
}

void Reorder::check(const Workspace& space) const {
  require_shape(space, *input, output->extent(), order->size());
  require_shape(space, *output, input->extent(), order->size());
  require(input != output, "reordering cannot overwrite its input");
}

void Reorder::run(const Workspace& space, const Step& step) const {
  const float width = static_cast<float>(order->size());
  for_each_row(space, step.rows(input->extent()), kCheapRowsPerTask, [&](Index row, int) {
    std::transform(
        order->data(), order->data() + order->size(), output->row(row),
        [&, from = input->row(row)](float at) { return at >= 0 && at < width ? from[static_cast<Index>(at)] : NAN; });
  });
}

void LayerNorm::check(const Workspace& space) const {
  RmsNorm{input, norm, nullptr, output}.check(space);
  require_size(bias, input->width());
}

void LayerNorm::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(input->extent()), kCheapRowsPerTask, [&](Index row, int) {
    space.device->kernels.layer_norm(input->row(row), input->width(), norm.view(), bias->data(), output->row(row));
  });
}

void Activate::check(const Workspace& space) const {
  require_shape(space, *input, output->extent(), output->width());
  require_shape(space, *output, input->extent(), input->width());
}

void Activate::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(input->extent()), kCheapRowsPerTask, [&](Index row, int) {
    space.device->kernels.activate(input->row(row), input->width(), curve, output->row(row));
  });
}

void ReadoutRows::check(const Workspace& space) const {
  require_shape(space, *input, Extent::kTokens, output->width());
  require_shape(space, *output, Extent::kReadouts, input->width());
}

void ReadoutRows::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kReadouts), kCheapRowsPerTask, [&](Index row, int) {
    std::copy_n(input->row(step.readout_row(row)), input->width(), output->row(row));
  });
}

void MeanRows::check(const Workspace& space) const { ReadoutRows{input, output}.check(space); }

void MeanRows::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kReadouts), 1, [&](Index readout, int) {
    const auto [first, end] = step.segment_around(step.readout_row(readout));
    const std::span mean(output->row(readout), output->width());
    std::ranges::fill(mean, 0.0f);
    for (Index row = first; row < end; ++row) {
      std::transform(mean.begin(), mean.end(), input->row(row), mean.begin(), std::plus());
    }
    for (float& sum : mean) sum /= static_cast<float>(end - first);
  });
}

void SumRanks::check(const Workspace& space) const {
  require_shape(space, *input, output->extent(), output->width());
  require_shape(space, *output, input->extent(), input->width());
  if (residual) require_shape(space, *residual, input->extent(), input->width());
}

void SumRanks::run(const Workspace& space, const Step& step) const {
  const Index rows = step.rows(input->extent()), width = input->width(), count = std::max<Index>(1, rows * width);
  float* sums = space.addends.reserve<float>(count);
  for_each_row(space, rows, kCheapRowsPerTask,
               [&](Index row, int) { std::copy_n(input->row(row), width, sums + row * width); });
  total(std::span(sums, count));
  for_each_row(space, rows, kCheapRowsPerTask, [&](Index row, int) {
    float* sum = sums + row * width;
    if (residual) std::transform(sum, sum + width, residual->row(row), sum, std::plus());
    std::copy_n(sum, width, output->row(row));
  });
}

}  // namespace headrace
