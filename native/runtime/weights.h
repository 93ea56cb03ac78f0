// What operations hold of a model. Whoever changes any of it sees to it that no step is running.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "runtime/band.h"

namespace headrace {

class Vector {
 public:
  explicit Vector(std::span<const float> values);

  const float* data() const { return values_.data(); }
  Index size() const { return std::ssize(values_) - kSlack; }
  void assign(Index start, std::span<const float> values);

 private:
  std::vector<float> values_;
};

using BandRef = std::shared_ptr<Band>;

// Adds `up` times `down` times the input to one band's outputs. Neither is quantised.
struct LowRank {
  BandRef down, up;
};

using Adapter = std::vector<std::optional<LowRank>>;  // for each band

// Bands that share an input, stacked along their outputs. If `gated`, they are the gate and up.
class Matrix {
 public:
  Matrix(std::vector<BandRef> bands, bool gated);

  const std::vector<BandRef>& bands() const { return bands_; }
  Index inputs() const { return bands_[0]->inputs(); }
  Index columns() const { return columns_; }
  Index outputs() const { return gated_ ? columns_ / 2 : columns_; }
  bool gated() const { return gated_; }
  void read_row(Index row, float* output) const;

  // Leaves the old weights in `other`, so that the caller chooses when they are freed.
  void swap_band(Index index, Band& other);

  const Adapter* adapter(Index slot) const;
  void set_adapter(Index slot, Adapter adapter);

 private:
  std::vector<BandRef> bands_;
  bool gated_;
  Index columns_ = 0;
  std::map<Index, Adapter> adapters_;
};

}  // namespace headrace
