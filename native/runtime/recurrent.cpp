// Splits a recurrent layer over the threads. A task takes one head of one sequence through all its tokens.
//
// The first parallel loop convolves the queries and keys, which several heads share. The second does the rest for each
// head, and Mamba2's norm, which spans heads, needs a third. A task alone owns its head's part of the sequence's state
// slots and draft record, so it can read and overwrite them in place.
#include "runtime/recurrent.h"

#include <cmath>
#include <functional>

namespace headrace {
namespace {

// A task works on at most this many tokens at a time, so that their values stay in cache from one kernel to the next.
constexpr Index kRunTokens = 32;
// A decay below e^-40 counts as 0. Multiplying by it could give subnormal numbers, which some processors are slow on.
constexpr float kMinLogDecay = -40;

// Calls `advance(offset, count)` for consecutive runs of the sequence's tokens, and between them `store(slot)` wherever
// the state is to be stored.
void for_each_run(const RecurrentSequence& sequence, const auto& advance, const auto& store) {
  Index offset = 0;
  const auto advance_to = [&](Index end) {
    for (Index count; (count = std::min(kRunTokens, end - offset)) > 0; offset += count) advance(offset, count);
  };
  for (const RecurrentSequence::Store& each : sequence.stores) {
    advance_to(each.offset);
    store(each.slot);
  }
  advance_to(sequence.end);
}

void transpose(const float* __restrict from, Index rows, auto columns, float* __restrict to, Index stride) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) to[column * stride + row] = from[row * columns + column];
  }
}

// What the tasks of one layer share.
struct Layer {
  const Recurrent& op;
  const StatePool& pool;
  const StateShape& shape;
  const Kernels& kernels;

  bool is(RecurrentKind kind) const { return shape.kind == kind; }

  // These two return the first convolution channel of a group's query (`side` 0) or key (`side` 1), and of a head's
  // value. Mamba2's channels are [x | B | C], which are its values, keys and queries.
  Index key_channel(Index group, Index side) const {
    const Index first =
        is(RecurrentKind::kMamba2) ? shape.value_width() + (1 - side) * shape.key_width() : side * shape.key_width();
    return first + group * shape.key_size;
  }
  Index value_channel(Index head) const {
    return (is(RecurrentKind::kMamba2) ? 0 : 2 * shape.key_width()) + head * shape.value_size;
  }

  // Copies some of the convolution's inputs for one of the step's rows.
  void read_channels(Index row, Index channel, Index count, float* to) const {
    const float* from = op.input->row(row) + channel + (is(RecurrentKind::kMamba2) ? shape.value_width() : 0);
    if (is(RecurrentKind::kShortConv)) {
      std::transform(from, from + count, from + 2 * shape.value_width(), to, std::multiplies());
    } else {
      std::copy_n(from, count, to);
    }
  }

  // Returns the gate of a head's output: z, or the short convolution's C.
  const float* gate(Index row, Index head) const {
    return op.input->row(row) + (is(RecurrentKind::kMamba2) ? 0 : shape.conv_channels()) + head * shape.value_size;
  }

  // Returns the factor by which a row shrinks a head's matrix, and the rate at which it writes to that matrix.
  std::pair<float, float> decay_and_rate(Index row, Index head) const {
    const bool is_mamba = is(RecurrentKind::kMamba2);
    const float* steps =
        is_mamba ? op.input->row(row) + shape.value_width() + shape.conv_channels() : op.ba->row(row) + shape.heads;
    const float biased = steps[head] + op.dt_bias->data()[head];
    const float softplus = std::max(biased, 0.0f) + std::log1p(std::exp(-std::abs(biased)));
    const float dt = std::clamp(softplus, op.min_dt, op.max_dt), log_decay = -std::exp(op.a_log->data()[head]) * dt;
    return {log_decay < kMinLogDecay ? 0 : std::exp(log_decay),
            is_mamba ? dt : 1 / (1 + std::exp(-op.ba->row(row)[head]))};
  }
};

// Convolves one head's channels over a sequence, a run of tokens at a time.
class Convolution {
 public:
  static Index scratch_floats(const StateShape& shape) {
    return (2 * shape.conv_kernel + kRunTokens) * std::max(shape.padded_key_size(), shape.padded_value_size());
  }

  // `window` holds the inputs before the sequence's first token, or is null for zeros.
  Convolution(const Layer& layer, const RecurrentSequence& sequence, Index channel, Index size, const float* window,
              float* scratch)
      : layer_(layer),
        sequence_(sequence),
        channel_(channel),
        size_(size),
        width_(round_up(size, kStatePanel)),
        kernel_(layer.shape.conv_kernel),
        taps_(scratch),
        inputs_(taps_ + (kernel_ + 1) * width_) {
    if (size < width_) std::fill_n(scratch, scratch_floats(layer.shape), 0.0f);
    const float* weight = layer.op.conv_weight->data() + channel * kernel_;
    // Nearly every model has four taps, and the compiler vectorizes the loop only if it knows their number.
    kernel_ == 4 ? transpose(weight, size, std::integral_constant<Index, 4>(), taps_, width_)
                 : transpose(weight, size, kernel_, taps_, width_);
    copy_or_zero(layer.op.conv_bias ? layer.op.conv_bias->data() + channel : nullptr, size, taps_ + kernel_ * width_);
    copy_or_zero(window, window_floats(), inputs_);
  }

  void advance(Index offset, Index count, float length, Rows output) const {
    for (Index token = 0; token < count; ++token) {
      float* to = inputs_ + window_floats() + token * width_;
      if (offset + token < sequence_.replayed) {
        std::copy_n(recorded(offset + token), size_, to);
      } else {
        layer_.read_channels(sequence_.row(offset + token), channel_, size_, to);
      }
    }
    const bool silu = !layer_.is(RecurrentKind::kShortConv);
    layer_.kernels.convolve({inputs_, taps_, width_, kernel_, count, silu, length, output});
    const float* window = inputs_ + count * width_;
    std::copy(window, window + window_floats(), inputs_);
  }

  void store_window(float* to) const { std::copy_n(inputs_, window_floats(), to); }

  // Overwrites the draft record, so it must come after the replay.
  void record_drafts() const {
    for (Index offset = sequence_.first_draft; offset < sequence_.end; ++offset) {
      layer_.read_channels(sequence_.row(offset), channel_, size_, recorded(offset - sequence_.first_draft));
    }
  }

 private:
  static void copy_or_zero(const float* from, Index count, float* to) {
    from ? std::copy_n(from, count, to) : std::fill_n(to, count, 0.0f);
  }

  Index window_floats() const { return (kernel_ - 1) * width_; }
  float* recorded(Index token) const {
    return layer_.pool.draft(sequence_.batch_slot, layer_.op.layer, token) + channel_;
  }

  const Layer& layer_;
  const RecurrentSequence& sequence_;
  Index channel_, size_, width_, kernel_;
  float *taps_, *inputs_;  // as in `ConvTask`
};

// Convolves a group's queries (`side` 0) or keys (`side` 1) into `output`, which has a row for each offset.
void run_keys(const Layer& layer, const RecurrentSequence& sequence, Index group, Index side, float* output,
              float* scratch) {
  const StateShape& shape = layer.shape;
  const auto window = [&](Index slot) { return layer.pool.key_window(slot, layer.op.layer, group, side); };
  const Convolution convolution(layer, sequence, layer.key_channel(group, side), shape.key_size,
                                sequence.source == kNoState ? nullptr : window(sequence.source), scratch);
  const float length = layer.is(RecurrentKind::kMamba2) ? 0 : side ? 1 : 1 / std::sqrt(1.0f * shape.key_size);
  const Index stride = shape.padded_key_size();
  for_each_run(
      sequence,
      [&](Index offset, Index count) {
        convolution.advance(offset, count, length, {output + offset * stride, stride});
      },
      [&](Index slot) { convolution.store_window(window(slot)); });
  convolution.record_drafts();
}

// Takes one head through a sequence: convolves its values, advances its matrix, and writes its gated outputs.
class HeadTask {
 public:
  static Index scratch_floats(const StateShape& shape) {
    return Convolution::scratch_floats(shape) + kRunTokens * shape.padded_value_size() + shape.matrix_floats();
  }

  // `queries` and `keys` are the outputs of `run_keys` for the head's group.
  HeadTask(const Layer& layer, const RecurrentSequence& sequence, Index head, float* queries, float* keys,
           float* scratch)
      : layer_(layer),
        shape_(layer.shape),
        sequence_(sequence),
        head_(head),
        queries_(queries),
        keys_(keys),
        convolution_(layer, sequence, layer.value_channel(head), shape_.value_size,
                     sequence.source == kNoState ? nullptr : window(sequence.source), scratch),
        values_{scratch + Convolution::scratch_floats(shape_), shape_.padded_value_size()},
        spare_matrix_(values_.data + kRunTokens * values_.stride),
        current_(sequence.source == kNoState ? spare_matrix_ : matrix(sequence.source)) {
    if (sequence.source == kNoState) std::fill_n(spare_matrix_, shape_.matrix_floats(), 0.0f);
  }

  void run() {
    for_each_run(
        sequence_, [&](Index offset, Index count) { advance(offset, count); }, [&](Index slot) { store(slot); });
    convolution_.record_drafts();
    for (Index offset = sequence_.first_draft; shape_.key_size && offset < sequence_.end; ++offset) {
      float* record = recorded(offset - sequence_.first_draft);
      std::tie(record[0], record[1]) = layer_.decay_and_rate(sequence_.row(offset), head_);
    }
  }

 private:
  void advance(Index offset, Index count) {
    convolution_.advance(offset, count, 0, values_);
    // The gates are in rows far apart, which the processor would not prefetch by itself.
    for (Index at = std::max(offset, sequence_.replayed); at < offset + count; ++at) {
      const float* gate = layer_.gate(sequence_.row(at), head_);
      for (Index i = 0; i < shape_.value_size; i += kStatePanel) __builtin_prefetch(gate + i, 0, 2);
    }
    if (shape_.key_size) scan(offset, count);
    const Norm norm = layer_.is(RecurrentKind::kGatedDeltaNet) ? layer_.op.norm.view() : Norm{};
    for (Index at = std::max(offset, sequence_.replayed); at < offset + count; ++at) {
      const Index row = sequence_.row(at);
      layer_.kernels.gated_norm({values_.data + (at - offset) * values_.stride, shape_.value_size, norm,
                                 layer_.gate(row, head_), !layer_.is(RecurrentKind::kShortConv),
                                 layer_.op.output->row(row) + head_ * shape_.value_size});
    }
  }

  // The matrix is advanced in the target slot, which saves a copy. Draft tokens use a spare one, which is discarded.
  void scan(Index offset, Index count) {
    float decays[kRunTokens], rates[kRunTokens];
    for (Index token = 0, at = offset; token < count; ++token, ++at) {
      std::tie(decays[token], rates[token]) = at < sequence_.replayed ? std::pair(recorded(at)[0], recorded(at)[1])
                                                                      : layer_.decay_and_rate(sequence_.row(at), head_);
    }
    const bool is_stored = sequence_.target != kNoState && offset < sequence_.first_draft;
    float* target = is_stored ? matrix(sequence_.target) : spare_matrix_;
    const Index stride = shape_.padded_key_size();
    layer_.kernels.scan({.source = current_,
                         .target = target,
                         .key_size = shape_.key_size,
                         .value_size = values_.stride,
                         .tokens = count,
                         .queries = {queries_ + offset * stride, stride},
                         .keys = {keys_ + offset * stride, stride},
                         .values = values_,
                         .decays = decays,
                         .rates = rates,
                         .delta_rule = layer_.is(RecurrentKind::kGatedDeltaNet),
                         .skip = layer_.op.skip ? layer_.op.skip->data()[head_] : 0});
    current_ = target;
  }

  void store(Index slot) const {
    convolution_.store_window(window(slot));
    if (matrix(slot) != current_) std::copy_n(current_, shape_.matrix_floats(), matrix(slot));
  }

  float* window(Index slot) const { return layer_.pool.value_window(slot, layer_.op.layer, head_); }
  float* matrix(Index slot) const { return layer_.pool.matrix(slot, layer_.op.layer, head_); }
  float* recorded(Index token) const {
    return layer_.pool.draft(sequence_.batch_slot, layer_.op.layer, token) + shape_.conv_channels() + 2 * head_;
  }

  const Layer& layer_;
  const StateShape& shape_;
  const RecurrentSequence& sequence_;
  Index head_;
  float *queries_, *keys_;
  Convolution convolution_;
  Rows values_;
  float* spare_matrix_;
  const float* current_;  // the matrix after the tokens so far
};

}  // namespace

void Recurrent::check(const Workspace& workspace) const {
  require(workspace.recurrent != nullptr, "a recurrent layer needs a recurrent cache group");
  require_below(layer, workspace.recurrent->layers(), "recurrent layer");
  const StateShape& shape = workspace.recurrent->shape();
  const bool is_delta_net = shape.kind == RecurrentKind::kGatedDeltaNet,
             is_mamba = shape.kind == RecurrentKind::kMamba2;
  const bool has_matrix = is_delta_net || is_mamba;
  require(conv_weight && bool(ba) == is_delta_net && bool(skip) == is_mamba && bool(a_log) == has_matrix &&
              bool(dt_bias) == has_matrix && bool(norm.weight) == has_matrix,
          "the recurrent cache group was made for another kind of layer");
  require(min_dt <= max_dt, "the limits of dt are out of order");
  const Index width =
      has_matrix ? shape.conv_channels() + shape.value_width() + (is_mamba ? shape.heads : 0) : 3 * shape.value_width();
  require_shape(workspace, *input, RowKind::kTokens, width);
  if (ba) require_shape(workspace, *ba, RowKind::kTokens, 2 * shape.heads);
  require_shape(workspace, *output, RowKind::kTokens, shape.value_width());
  require(output != ba, "a recurrent layer cannot overwrite its input");
  require_size(conv_weight, shape.conv_channels() * shape.conv_kernel);
  require_size(conv_bias, shape.conv_channels());
  for (const VectorRef& vector : {a_log, dt_bias, skip}) require_size(vector, shape.heads);
  require_size(norm.weight, is_mamba ? shape.value_width() : shape.value_size);
}

void Recurrent::run(const Workspace& workspace, const Step& step) const {
  const Layer shared{*this, *workspace.recurrent, workspace.recurrent->shape(), workspace.device->kernels};
  const StateShape& shape = shared.shape;
  const std::span<const RecurrentSequence> sequences = step.recurrent_sequences();
  ThreadPool& threads = workspace.device->pool;
  const Index thread_floats = HeadTask::scratch_floats(shape);
  float* scratch = workspace.states.reserve<float>(threads.threads() * thread_floats);

  // The convolved queries and keys are [group][query or key][sequence][offset][padded key size].
  std::vector<Index> starts{0};
  for (const RecurrentSequence& each : sequences) starts.push_back(starts.back() + each.end * shape.padded_key_size());
  float* convolved = workspace.intermediates.reserve<float>(2 * shape.groups * starts.back() + kPadding);
  const auto convolved_of = [&](Index sequence, Index group, Index side) {
    return convolved + (2 * group + side) * starts.back() + starts[sequence];
  };

  if (shape.key_size) {
    threads.run(std::ssize(sequences) * shape.groups * 2, [&](Index task, int thread) {
      const Index sequence = task / 2 / shape.groups, group = task / 2 % shape.groups, side = task % 2;
      run_keys(shared, sequences[sequence], group, side, convolved_of(sequence, group, side),
               scratch + thread * thread_floats);
    });
  }
  threads.run(std::ssize(sequences) * shape.heads, [&](Index task, int thread) {
    const Index sequence = task / shape.heads, head = task % shape.heads, group = head / shape.heads_per_group();
    HeadTask(shared, sequences[sequence], head, convolved_of(sequence, group, 0), convolved_of(sequence, group, 1),
             scratch + thread * thread_floats)
        .run();
  });
  if (shape.kind != RecurrentKind::kMamba2) return;
  const Index width = shape.value_width() / shape.groups;
  for_each_row(workspace, step.rows(RowKind::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    for (Index column = 0; column < shape.value_width(); column += width) {
      float* values = output->row(row) + column;
      shared.kernels.gated_norm({values, width, {norm.weight->data() + column, norm.eps}, nullptr, false, values});
    }
  });
}

}  // namespace headrace
