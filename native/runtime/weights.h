// A model's weights, as operations hold them. Callers must change them only while no step is running.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "runtime/packed_weight.h"

namespace headrace {

// A float32 vector, such as a bias or a norm's weight, followed by the padding that kernels rely on.
class Vector {
 public:
  explicit Vector(std::span<const float> values);

  const float* data() const { return values_.data(); }
  Index size() const { return std::ssize(values_) - kPadding; }
  void assign(Index start, std::span<const float> values);

 private:
  std::vector<float> values_;
};

using PackedWeightRef = std::shared_ptr<PackedWeight>;

// The LoRA weights of one part of a matrix, which add lora_B @ lora_A @ input to its outputs. Neither is quantized.
struct LoraPair {
  PackedWeightRef lora_a, lora_b;
};

using LoraAdapter = std::vector<std::optional<LoraPair>>;  // one for each part

// A fused matrix, such as the QKV projection. Its parts are packed weights that share an input, stacked along their
// outputs. If it is `gated`, the two parts are the gate and up projections, and the activation halves its `columns()`
// to `outputs()`.
class Matrix {
 public:
  Matrix(std::vector<PackedWeightRef> parts, bool gated);

  const std::vector<PackedWeightRef>& parts() const { return parts_; }
  Index inputs() const { return parts_[0]->inputs(); }
  Index columns() const { return columns_; }
  Index outputs() const { return gated_ ? columns_ / 2 : columns_; }
  bool gated() const { return gated_; }
  // Returns the passes of a matmul with this matrix: two if its gate and up projections differ in format, or else one.
  std::span<const MatmulPass> passes() const;
  void read_row(Index row, float* output) const;

  // Replaces one part's weights. The old ones are left in `other`, so that the caller chooses when they are freed.
  void swap_part(Index index, PackedWeight& other);

  const LoraAdapter* adapter(Index slot) const;
  void set_adapter(Index slot, LoraAdapter adapter);

 private:
  std::vector<PackedWeightRef> parts_;
  bool gated_;
  Index columns_ = 0;
  std::map<Index, LoraAdapter> adapters_;
};

}  // namespace headrace
