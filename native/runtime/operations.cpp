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

void Embed::check(const Workspace& workspace) const {
  if (table) require_packed(workspace, *table, false);
  require_shape(workspace, *output, RowKind::kTokens, table ? table->inputs() : output->width());
  if (image_token) require_below(*image_token, table ? table->outputs() : 0, "image token");
}

void Embed::check(const Step& step) const {
  if (image_token) return;
  // Where there is a table, DeepStack features may follow a row's embedding.
  for (const auto embedding : step.input_embeddings()) {
    require(std::ssize(embedding) % output->width() == 0 && (table || std::ssize(embedding) <= output->width()),
            "the input embeddings' width does not match the model");
  }
  require(table || std::ranges::count(step.input_embeddings(), output->width(), std::ranges::ssize) ==
                       step.rows(RowKind::kTokens),
          "this forward pass needs an input embedding for each token");
}

void Embed::run(const Workspace& workspace, const Step& step) const {
  for_each_row(workspace, step.rows(RowKind::kTokens), 2, [&](Index row, int) {
    float* values = output->row(row);
    const bool is_image = !step.input_embeddings().empty() && !step.input_embeddings()[row].empty();
    if (is_image && !image_token)
      return void(std::ranges::copy(step.input_embeddings()[row].first(output->width()), values));
    table->read_row(is_image ? *image_token : step.token_id(row), values);
    if (scale == 1) return;
    for (float& value : std::span(values, output->width())) value *= scale;
  });
}

void DeepStackFeatures::check(const Workspace& workspace) const {
  require(level >= 0, "a DeepStack level cannot be negative");
  require_shape(workspace, *output, RowKind::kTokens, output->width());
}

void DeepStackFeatures::check(const Step& step) const {
  for (const auto embedding : step.input_embeddings()) {
    require(embedding.empty() || std::ssize(embedding) / output->width() - 1 > level,
            "the input embeddings lack the model's DeepStack features");
  }
}

void DeepStackFeatures::run(const Workspace& workspace, const Step& step) const {
  const Index width = output->width();
  const auto embeddings = step.input_embeddings();
  for_each_row(workspace, step.rows(RowKind::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    if (embeddings.empty() || embeddings[row].empty()) return void(std::fill_n(output->row(row), width, 0.0f));
    std::ranges::copy(embeddings[row].subspan((1 + level) * width, width), output->row(row));
  });
}

void AddEmbedding::check(const Workspace& workspace) const {
  require_packed(workspace, *table, false);
  require_shape(workspace, *input, RowKind::kTokens, table->inputs());
  require_shape(workspace, *output, RowKind::kTokens, table->inputs());
  require(input != output, "adding an embedding cannot overwrite its input");
}

void AddEmbedding::check(const Step& step) const {
  const Index rows = step.rows(RowKind::kTokens);
  const bool by_type = by == TokenProperty::kType;
  require(!by_type || std::ssize(step.token_types()) == rows, "a batch needs a type for each token");
  for (Index row = 0; row < rows; ++row) {
    require_below(table_row(step, by, row), table->outputs(), by_type ? "token type" : "position");
  }
}

void AddEmbedding::run(const Workspace& workspace, const Step& step) const {
  for_each_row(workspace, step.rows(RowKind::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    float* sum = output->row(row);
    table->read_row(table_row(step, by, row), sum);
    std::transform(sum, sum + output->width(), input->row(row), sum, std::plus());
  });
}

void RmsNorm::check(const Workspace& workspace) const {
  require(norm.weight != nullptr, "a norm needs its weight");
  require_shape(workspace, *input, output->row_kind(), norm.weight->size());
  require_shape(workspace, *output, input->row_kind(), norm.weight->size());
  if (residual) require_shape(workspace, *residual, input->row_kind(), input->width());
}

void RmsNorm::run(const Workspace& workspace, const Step& step) const {
  for_each_row(workspace, step.rows(input->row_kind()), kCheapRowsPerTask, [&](Index row, int) {
    workspace.device->kernels.rms_norm(input->row(row), input->width(), norm.view(),
                                       residual ? residual->row(row) : nullptr, output->row(row));
  });
}

void Reorder::check(const Workspace& workspace) const {
  require_shape(workspace, *input, output->row_kind(), order->size());
  require_shape(workspace, *output, input->row_kind(), order->size());
  require(input != output, "reordering cannot overwrite its input");
}

void Reorder::run(const Workspace& workspace, const Step& step) const {
  const float width = static_cast<float>(order->size());
  for_each_row(workspace, step.rows(input->row_kind()), kCheapRowsPerTask, [&](Index row, int) {
    std::transform(
        order->data(), order->data() + order->size(), output->row(row),
        [&, from = input->row(row)](float at) { return at >= 0 && at < width ? from[static_cast<Index>(at)] : NAN; });
  });
}

void LayerNorm::check(const Workspace& workspace) const {
  RmsNorm{input, norm, nullptr, output}.check(workspace);
  require_size(bias, input->width());
}

void LayerNorm::run(const Workspace& workspace, const Step& step) const {
  for_each_row(workspace, step.rows(input->row_kind()), kCheapRowsPerTask, [&](Index row, int) {
    workspace.device->kernels.layer_norm(input->row(row), input->width(), norm.view(), bias->data(), output->row(row));
  });
}

void SelectLogitsRows::check(const Workspace& workspace) const {
  require_shape(workspace, *input, RowKind::kTokens, output->width());
  require_shape(workspace, *output, RowKind::kLogits, input->width());
}

void SelectLogitsRows::run(const Workspace& workspace, const Step& step) const {
  for_each_row(workspace, step.rows(RowKind::kLogits), kCheapRowsPerTask, [&](Index row, int) {
    std::copy_n(input->row(step.token_of_logits_row(row)), input->width(), output->row(row));
  });
}

void MeanRows::check(const Workspace& workspace) const { SelectLogitsRows{input, output}.check(workspace); }

void MeanRows::run(const Workspace& workspace, const Step& step) const {
  for_each_row(workspace, step.rows(RowKind::kLogits), 1, [&](Index logits_row, int) {
    const auto [first, end] = step.sequence_rows(step.token_of_logits_row(logits_row));
    const std::span mean(output->row(logits_row), output->width());
    std::ranges::fill(mean, 0.0f);
    for (Index row = first; row < end; ++row) {
      std::transform(mean.begin(), mean.end(), input->row(row), mean.begin(), std::plus());
    }
    for (float& sum : mean) sum /= static_cast<float>(end - first);
  });
}

void AllReduce::check(const Workspace& workspace) const {
  require_shape(workspace, *input, output->row_kind(), output->width());
  require_shape(workspace, *output, input->row_kind(), input->width());
  if (residual) require_shape(workspace, *residual, input->row_kind(), input->width());
}

void AllReduce::run(const Workspace& workspace, const Step& step) const {
  const Index rows = step.rows(input->row_kind()), width = input->width(), count = std::max<Index>(1, rows * width);
  float* sums = workspace.intermediates.reserve<float>(count);
  for_each_row(workspace, rows, kCheapRowsPerTask,
               [&](Index row, int) { std::copy_n(input->row(row), width, sums + row * width); });
  reduce(std::span(sums, count));
  for_each_row(workspace, rows, kCheapRowsPerTask, [&](Index row, int) {
    float* sum = sums + row * width;
    if (residual) std::transform(sum, sum + width, residual->row(row), sum, std::plus());
    std::copy_n(sum, width, output->row(row));
  });
}

}  // namespace headrace
