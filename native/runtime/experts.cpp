// A token's row starts as its residual, and takes its experts' terms in the order of their indices. Experts run in that
// order too, a few at a time, so their activations take little memory and stay in cache.
#include "runtime/experts.h"

#include <numeric>

#include "runtime/products.h"

namespace headrace {
namespace {

constexpr Index kWaveRows = 256;  // a wave takes experts until it has this many rows

// The step's choices, and a place for each among all of them in order of their experts.
struct Dispatch {
  std::vector<Choice> choices;       // [row][chosen]
  std::vector<Index> places;         // likewise
  std::vector<Index> starts;         // each expert's first place, and then the end
  std::vector<const float*> inputs;  // for each place

  Dispatch(const Workspace& space, const Mix& mix, Index rows) {
    const Routing& routing = mix.mixture->routing;
    choices.resize(rows * routing.chosen);
    for_each_row(space, rows, kCheapRowsPerTask, [&](Index row, int) {
      routing.route(std::span(mix.logits->row(row), mix.logits->width()), &choices[row * routing.chosen]);
    });
    starts.resize(mix.logits->width() + 1);
    for (const Choice& choice : choices) ++starts[choice.expert + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<Index> next = starts;
    inputs.resize(choices.size());
    for (Index i = 0; i < std::ssize(choices); ++i) {
      inputs[places.emplace_back(next[choices[i].expert]++)] = mix.input->row(i / routing.chosen);
    }
  }
};

// Some experts that have rows, and where each one's begin among the wave's.
struct Wave {
  std::vector<const Expert*> experts;
  std::vector<Index> bounds = {0};

  Index rows() const { return bounds.back(); }
};

// Takes the wave's rows through the gates and ups of their experts, or with no activation, through the downs.
void multiply(const Workspace& space, const Wave& wave, std::span<const float* const> inputs, Activation activation,
              Rows output) {
  const Kernels& kernels = space.device->kernels;
  const bool gated = activation != Activation::kNone;
  const Band& model = *(gated ? wave.experts[0]->up : wave.experts[0]->down)->bands()[0];
  const std::vector<Tiles> tiles =
      prepare_runs(space, kernels.arithmetic(model.format()), inputs, wave.bounds, model.inputs());
  Products products(space, std::ssize(tiles));
  for (Index i = 0; i < std::ssize(tiles); ++i) {
    const Expert& expert = *wave.experts[i];
    const std::vector<BandRef>& bands = (gated ? expert.up : expert.down)->bands();
    const VectorRef& bias = gated ? expert.up_bias : expert.down_bias;
    const Rows own{output.data + wave.bounds[i] * output.stride, output.stride};
    MatmulTask whole = product(kernels, tiles[i], *bands[0], 0, own, gated ? bands[1].get() : nullptr);
    whole.activation = activation;
    whole.bias = bias ? bias->data() : nullptr;
    products.add(whole);
  }
  products.run();
}

// Returns the experts' outputs.
Rows run_wave(const Workspace& space, const Wave& wave, std::span<const float* const> inputs, Activation activation) {
  const Matrix& down = *wave.experts[0]->down;
  const Index inner_stride = padded_stride(down.inputs()), outer_stride = padded_stride(down.outputs());
  const Rows inner{space.addends.reserve<float>(wave.rows() * (inner_stride + outer_stride)), inner_stride};
  const Rows outer{inner.data + wave.rows() * inner_stride, outer_stride};
  multiply(space, wave, inputs, activation, inner);
  std::vector<const float*> inner_rows(wave.rows());
  for (Index row = 0; row < wave.rows(); ++row) inner_rows[row] = inner.data + row * inner_stride;
  multiply(space, wave, inner_rows, Activation::kNone, outer);
  return outer;
}

}  // namespace

void Mix::check(const Workspace& space) const {
  const Index count = std::ssize(mixture->experts), width = input->width();
  mixture->routing.check(count);
  require(mixture->activation != Activation::kNone, "experts need an activation");
  const Expert& model = mixture->experts[0];
  for (const auto& [up, down, up_bias, down_bias] : mixture->experts) {
    require_packed(space, *up, true);
    require_packed(space, *down, false);
    require(up->inputs() == width && down->inputs() == up->outputs() && down->bands().size() == 1 &&
                down->outputs() == width,
            "an expert must lead from the input's width back to it");
    require(up->bands()[0]->stands_in_for(*model.up->bands()[0]) &&
                down->bands()[0]->stands_in_for(*model.down->bands()[0]),
            "the experts must have one shape and one format");
    require_size(up_bias, up->columns());
    require_size(down_bias, width);
  }
  require_shape(space, *input, output->extent(), width);
  require_shape(space, *logits, input->extent(), count);
  require_shape(space, *output, input->extent(), width);
  if (residual) require_shape(space, *residual, input->extent(), width);
  require(input != output, "experts cannot overwrite their input");
}

void Mix::run(const Workspace& space, const Step& step) const {
  const Index rows = step.rows(input->extent()), width = input->width(), chosen = mixture->routing.chosen;
  const Dispatch dispatch(space, *this, rows);
  for (Index first = 0, expert = 0; first < rows * chosen;) {
    Wave wave;
    for (; expert < std::ssize(mixture->experts) && wave.rows() < kWaveRows; ++expert) {
      if (dispatch.starts[expert + 1] == dispatch.starts[expert]) continue;
      wave.experts.push_back(&mixture->experts[expert]);
      wave.bounds.push_back(dispatch.starts[expert + 1] - first);
    }
    const Rows terms = run_wave(space, wave, std::span(dispatch.inputs).subspan(first), mixture->activation);
    for_each_row(space, rows, kCheapRowsPerTask, [&](Index row, int) {
      float* sum = output->row(row);
      if (first == 0 && !residual) std::fill_n(sum, width, 0);
      if (first == 0 && residual && residual != output) std::copy_n(residual->row(row), width, sum);
      for (Index i = row * chosen; i < (row + 1) * chosen; ++i) {
        const Index place = dispatch.places[i] - first;
        if (place < 0 || place >= wave.rows()) continue;
        std::transform(
            sum, sum + width, terms.data + place * terms.stride, sum,
            [weight = dispatch.choices[i].weight](float so_far, float term) { return so_far + weight * term; });
      }
    });
    first += wave.rows();
  }
}

}  // namespace headrace
