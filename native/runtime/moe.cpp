// Runs a MoE layer. The experts run in the order of their indices, a few (a chunk) at a time, so that their activations
// take little memory and stay in cache. A token's output starts as its residual, and its experts' weighted outputs are
// added in that same order, whatever else is in the batch.
#include "runtime/moe.h"

#include <numeric>

#include "runtime/matmul_batch.h"

namespace headrace {
namespace {

constexpr Index kChunkRows = 256;  // experts are added to a chunk until it has this many rows

// The step's routing, with its (token, expert) pairs sorted by expert.
struct Dispatch {
  std::vector<ExpertChoice> choices;  // the chosen experts and their weights, as [row][top_k]
  std::vector<Index> sorted_indices;  // the index of each choice after sorting, as [row][top_k]
  std::vector<Index> starts;          // each expert's first sorted index, and then the total
  std::vector<const float*> inputs;   // the input row of each sorted pair

  Dispatch(const Workspace& workspace, const FusedMoe& moe, Index rows) {
    const MoeRouting& routing = moe.weights->routing;
    choices.resize(rows * routing.top_k);
    for_each_row(workspace, rows, kCheapRowsPerTask, [&](Index row, int) {
      routing.route(std::span(moe.logits->row(row), moe.logits->width()), &choices[row * routing.top_k]);
    });
    starts.resize(moe.logits->width() + 1);
    for (const ExpertChoice& choice : choices) ++starts[choice.expert + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Index> next = starts;
    inputs.resize(choices.size());
    for (Index i = 0; i < std::ssize(choices); ++i) {
      inputs[sorted_indices.emplace_back(next[choices[i].expert]++)] = moe.input->row(i / routing.top_k);
    }
  }
};

// Experts that run together, and the offset of each one's rows within the chunk.
struct ExpertChunk {
  std::vector<const Expert*> experts;
  std::vector<Index> bounds = {0};

  Index rows() const { return bounds.back(); }
};

enum class Projection { kUp, kDown };

// Multiplies the chunk's rows by one projection of their experts, which is gated if there is an activation.
void multiply(const Workspace& workspace, const ExpertChunk& chunk, std::span<const float* const> inputs,
              Projection projection, GatedActivation activation, Rows output) {
  const Kernels& kernels = workspace.device->kernels;
  const bool is_up = projection == Projection::kUp;
  const auto matrix_of = [&](const Expert& expert) -> const Matrix& { return *(is_up ? expert.up : expert.down); };
  const Matrix& first_matrix = matrix_of(*chunk.experts[0]);
  for (const MatmulPass pass : first_matrix.passes()) {
    const MatmulConfig config = kernels.matmul_config(weights_of_pass(first_matrix, pass).parts[0]->format());
    const std::vector<Tiles> tiles = prepare_groups(workspace, config, inputs, chunk.bounds, first_matrix.inputs());
    MatmulBatch matmuls(workspace, std::ssize(tiles));
    for (Index i = 0; i < std::ssize(tiles); ++i) {
      const Expert& expert = *chunk.experts[i];
      const auto [parts, up] = weights_of_pass(matrix_of(expert), pass);
      const VectorRef& bias = is_up ? expert.up_bias : expert.down_bias;
      const Rows expert_output{output.data + chunk.bounds[i] * output.stride, output.stride};
      MatmulTask task = matmul_task(kernels, tiles[i], *parts[0], 0, expert_output, up);
      task.pass = pass;
      task.activation = activation;
      task.bias = bias ? bias->data() : nullptr;
      matmuls.add(task);
    }
    matmuls.run();
  }
}

// Runs the MLP of each expert in the chunk on its rows, and returns the outputs in the same order.
Rows run_chunk(const Workspace& workspace, const ExpertChunk& chunk, std::span<const float* const> inputs,
               ExpertActivation activation) {
  const Matrix& down = *chunk.experts[0]->down;
  const Index inner_stride = padded_stride(down.inputs()), outer_stride = padded_stride(down.outputs());
  const Rows inner{workspace.intermediates.reserve<float>(chunk.rows() * (inner_stride + outer_stride)), inner_stride};
  const Rows outer{inner.data + chunk.rows() * inner_stride, outer_stride};
  if (const auto* ungated = std::get_if<UngatedActivation>(&activation)) {
    multiply(workspace, chunk, inputs, Projection::kUp, GatedActivation::kNone, inner);
    for_each_row(workspace, chunk.rows(), kCheapRowsPerTask, [&](Index row, int) {
      float* values = inner.data + row * inner_stride;
      workspace.device->kernels.activate(values, down.inputs(), *ungated, values);
    });
  } else {
    multiply(workspace, chunk, inputs, Projection::kUp, std::get<GatedActivation>(activation), inner);
  }
  std::vector<const float*> inner_rows(chunk.rows());
  for (Index row = 0; row < chunk.rows(); ++row) inner_rows[row] = inner.data + row * inner_stride;
  multiply(workspace, chunk, inner_rows, Projection::kDown, GatedActivation::kNone, outer);
  return outer;
}

}  // namespace

void FusedMoe::check(const Workspace& workspace) const {
  const Index count = std::ssize(weights->experts), width = input->width();
  weights->routing.check(count);
  const auto* gated = std::get_if<GatedActivation>(&weights->activation);
  require(!gated || *gated != GatedActivation::kNone, "experts need an activation");
  const Expert& first_expert = weights->experts[0];
  for (const auto& [up, down, up_bias, down_bias] : weights->experts) {
    require_packed(workspace, *up, gated != nullptr);
    require(gated || up->parts().size() == 1, "an ungated expert's up projection must have one part");
    require_packed(workspace, *down, false);
    require(up->inputs() == width && down->inputs() == up->outputs() && down->parts().size() == 1 &&
                down->outputs() == width,
            "an expert's input and output must both have the hidden width");
    require(up->parts()[0]->same_layout(*first_expert.up->parts()[0]) &&
                up->parts().back()->same_layout(*first_expert.up->parts().back()) &&
                down->parts()[0]->same_layout(*first_expert.down->parts()[0]),
            "the experts must have one shape and one format");
    require_size(up_bias, up->columns());
    require_size(down_bias, width);
  }
  require_shape(workspace, *input, output->row_kind(), width);
  require_shape(workspace, *logits, input->row_kind(), count);
  require_shape(workspace, *output, input->row_kind(), width);
  if (residual) require_shape(workspace, *residual, input->row_kind(), width);
  require(input != output, "experts cannot overwrite their input");
}

void FusedMoe::run(const Workspace& workspace, const Step& step) const {
  const Index rows = step.rows(input->row_kind()), width = input->width(), top_k = weights->routing.top_k;
  const Dispatch dispatch(workspace, *this, rows);
  for (Index first = 0, expert = 0; first < rows * top_k;) {
    ExpertChunk chunk;
    for (; expert < std::ssize(weights->experts) && chunk.rows() < kChunkRows; ++expert) {
      if (dispatch.starts[expert + 1] == dispatch.starts[expert]) continue;
      chunk.experts.push_back(&weights->experts[expert]);
      chunk.bounds.push_back(dispatch.starts[expert + 1] - first);
    }
    const Rows expert_outputs =
        run_chunk(workspace, chunk, std::span(dispatch.inputs).subspan(first), weights->activation);
    for_each_row(workspace, rows, kCheapRowsPerTask, [&](Index row, int) {
      float* sum = output->row(row);
      if (first == 0 && !residual) std::fill_n(sum, width, 0);
      if (first == 0 && residual && residual != output) std::copy_n(residual->row(row), width, sum);
      for (Index i = row * top_k; i < (row + 1) * top_k; ++i) {
        const Index sorted_index = dispatch.sorted_indices[i] - first;
        if (sorted_index < 0 || sorted_index >= chunk.rows()) continue;
        std::transform(
            sum, sum + width, expert_outputs.data + sorted_index * expert_outputs.stride, sum,
            [weight = dispatch.choices[i].weight](float total, float term) { return total + weight * term; });
      }
    });
    first += chunk.rows();
  }
}

}  // namespace headrace
