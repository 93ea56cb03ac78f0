// A model's weights, as operations hold them. Callers must change them only while no step is running.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "runtime/packed_weight.h"

namespace headrace {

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

// Adds `up` times `down` times the input to one part's outputs. Neither factor is quantized.
struct LoraPair {
  PackedWeightRef down, up;
};

using LoraAdapter = std::vector<std::optional<LoraPair>>;  // one for each part

// Packed weights that share an input, stacked along their outputs. If `gated`, the parts are the gate and up weights.
class Matrix {
 public:
  Matrix(std::vector<PackedWeightRef> parts, bool gated);

  const std::vector<PackedWeightRef>& parts() const { return parts_; }
  Index inputs() const { return parts_[0]->inputs(); }
  Index columns() const { return columns_; }
  Index outputs() const { return gated_ ? columns_ / 2 : columns_; }
  bool gated() const { return gated_; }
  void read_row(Index row, float* output) const;

  // Leaves the old weights in `other`, so that the caller chooses when they are freed.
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
