// The convolution, the scan and the gated norm of recurrent layers.
//
// Each element of a matrix sees the same operations in the same order, however the tokens are divided into tasks.
#include "kernels/activations.h"
#include "kernels/entry_points.h"

namespace headrace::HEADRACE_ISA {
namespace {

constexpr float kL2NormEps = 1e-6f;
constexpr int kPanelVectors = kStatePanel / kLanes;

// The columns of a matrix that are scanned together: `Vectors` vectors, from one panel or from several.
template <int Vectors>
struct ColumnTile {
  const ScanTask& task;
  Index column;

  // Returns the offset of vector `v` of a row within the matrix.
  HEADRACE_INLINE Index at(Index row, int v) const {
    return (column + v / kPanelVectors * kStatePanel) * task.key_size + row * kStatePanel + v % kPanelVectors * kLanes;
  }

  // Adds `key @ matrix` to `sums`.
  HEADRACE_INLINE void read(const float* matrix, const float* key, Floats (&sums)[Vectors]) const {
    for (Index row = 0; row < task.key_size; ++row) {
      const Floats k = splat(key[row]);
      HEADRACE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[v] = multiply_add(load(matrix + at(row, v)), k, sums[v]);
    }
  }

  // Sets the target to `matrix * decay + outer(key, update)`, and adds `query @ target` to `outputs`.
  //
  // The delta rule's next update depends on `next key @ target`. With `ReadsAhead`, that product is added to `recalled`
  // in the same pass, so that a token loads and stores each element only once. With `Prefetches`, the pass asks for the
  // next tile, which lets its arithmetic hide the wait for memory.
  template <bool ReadsAhead, bool Prefetches>
  HEADRACE_INLINE void write(const float* matrix, Index token, const Floats (&update)[Vectors],
                             Floats (&outputs)[Vectors], Floats (&recalled)[Vectors]) const {
    const float *query = task.queries.data + token * task.queries.stride,
                *key = task.keys.data + token * task.keys.stride, *next_key = key + task.keys.stride;
    const Floats decay = splat(task.decays[token]);
    const ScanTask copy = task;  // a store to the matrix could otherwise alias the task, and force reloads
    const ColumnTile tile{copy, column};
    for (Index row = 0; row < copy.key_size; ++row) {
      const Floats q = splat(query[row]), k = splat(key[row]), next = ReadsAhead ? splat(next_key[row]) : Floats{};
      HEADRACE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats element = multiply_add(k, update[v], load(matrix + tile.at(row, v)) * decay);
        store(copy.target + tile.at(row, v), element);
        outputs[v] = multiply_add(element, q, outputs[v]);
        if constexpr (ReadsAhead) recalled[v] = multiply_add(element, next, recalled[v]);
        if (Prefetches && v % kPanelVectors == 0) {
          prefetch(reinterpret_cast<std::uintptr_t>(matrix) + tile.at(row, v + Vectors) * sizeof(float));
        }
      }
    }
  }

  template <bool DeltaRule>
  void scan() const {
    Floats recalled[Vectors] = {};
    if constexpr (DeltaRule) read(task.source, task.keys.data, recalled);
    for (Index token = 0; token < task.tokens; ++token) {
      float* values = task.values.data + token * task.values.stride + column;
      Floats update[Vectors], outputs[Vectors];
      HEADRACE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats value = load(values + v * kLanes);
        update[v] = (DeltaRule ? value - recalled[v] * task.decays[token] : value) * task.rates[token];
        outputs[v] = DeltaRule ? Floats{} : value * task.skip;
        recalled[v] = Floats{};
      }
      const float* matrix = token ? task.target : task.source;
      if (token + 1 < task.tokens) {
        write<DeltaRule, false>(matrix, token, update, outputs, recalled);
      } else {
        write<false, true>(matrix, token, update, outputs, recalled);
      }
      HEADRACE_UNROLL
      for (int v = 0; v < Vectors; ++v) store(values + v * kLanes, outputs[v]);
    }
  }
};

template <bool DeltaRule>
void scan_tiles(const ScanTask& task) {
  // The delta rule keeps three registers for each vector of a tile, so 16 registers are too few for four vectors.
  constexpr int kVectors = DeltaRule && kRegisters < 32 ? kPanelVectors : 4;
  Index column = 0;
  for (; column + kVectors * kLanes <= task.value_size; column += kVectors * kLanes) {
    ColumnTile<kVectors>{task, column}.template scan<DeltaRule>();
  }
  for (; column < task.value_size; column += kStatePanel) {
    ColumnTile<kPanelVectors>{task, column}.template scan<DeltaRule>();
  }
}

}  // namespace

void convolve(const ConvTask& task) {
  const Index width = task.width, kernel = task.kernel;
  const float* taps = task.taps;
  for (Index token = 0; token < task.tokens; ++token) {
    const float* inputs = task.inputs + token * width;
    float* output = task.output.data + token * task.output.stride;
    Floats squares{};
    for (Index i = 0; i < width; i += kLanes) {
      Floats sum = load(taps + kernel * width + i);
      for (Index at = i; at < kernel * width; at += width) sum = multiply_add(load(inputs + at), load(taps + at), sum);
      if (task.silu) sum = swish(sum, splat(1));
      squares = multiply_add(sum, sum, squares);
      store(output + i, sum);
    }
    if (!task.length) continue;
    const float factor = task.length / __builtin_sqrtf(sum_of(squares) + kL2NormEps);
    for (Index i = 0; i < width; i += kLanes) store(output + i, load(output + i) * factor);
  }
}

void scan(const ScanTask& task) { task.delta_rule ? scan_tiles<true>(task) : scan_tiles<false>(task); }

void gated_norm(const GateTask& task) {
  const auto [values, width, norm, gate, silu, output] = task;
  float factor = 1;
  if (norm.weight) {
    Floats squares{};
    for (Index i = 0; i < width; i += kLanes) {
      const Floats x = load_first(width - i, values + i);
      squares = multiply_add(x, x, squares);
    }
    factor = 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + norm.eps);
  }
  for (Index i = 0; i < width; i += kLanes) {
    Floats x = load_first(width - i, values + i);
    if (norm.weight) x = x * factor * load(norm.weight + i);
    if (gate) x *= silu ? swish(load_first(width - i, gate + i), splat(1)) : load_first(width - i, gate + i);
    store_first(width - i, output + i, x);
  }
}

}  // namespace headrace::HEADRACE_ISA
