#include "runtime/weights.h"

#include <algorithm>

namespace headrace {

Vector::Vector(std::span<const float> values) : values_(values.size() + kSlack) { assign(0, values); }

void Vector::assign(Index start, std::span<const float> values) {
  require_below(start, size() - std::ssize(values) + 1, "the start of a vector's part");
  std::ranges::copy(values, values_.begin() + start);
}

Matrix::Matrix(std::vector<BandRef> bands, bool gated) : bands_(std::move(bands)), gated_(gated) {
  require(!bands_.empty() && std::ranges::count(bands_, nullptr) == 0, "a matrix needs at least one part");
  require(!gated || (bands_.size() == 2 && bands_[0]->stands_in_for(*bands_[1])),
          "gate and up must have one shape and one format");
  for (const BandRef& band : bands_) {
    require(band->inputs() == inputs(), "the parts of a matrix must have the same number of inputs");
    columns_ += band->outputs();
  }
}

void Matrix::read_row(Index row, float* output) const {
  auto band = bands_.begin();
  while (row >= (*band)->outputs()) row -= (*band++)->outputs();
  (*band)->read_row(row, output);
}

void Matrix::swap_band(Index index, Band& other) {
  require_below(index, std::ssize(bands_), "part");
  require(other.stands_in_for(*bands_[index]), "a part's replacement must have its shape and its format");
  std::swap(*bands_[index], other);
}

const Adapter* Matrix::adapter(Index slot) const {
  const auto found = adapters_.find(slot);
  return found == adapters_.end() ? nullptr : &found->second;
}

void Matrix::set_adapter(Index slot, Adapter adapter) {
  require(slot > 0 && adapter.size() == bands_.size(), "an adapter needs a slot from 1, and an entry for each part");
  bool empty = true;
  for (std::size_t i = 0; i < adapter.size(); ++i) {
    if (!adapter[i]) continue;
    const Band &down = *adapter[i]->down, &up = *adapter[i]->up;
    require(down.inputs() == inputs() && down.outputs() == up.inputs() && up.outputs() == bands_[i]->outputs(),
            "an adapter's shape does not match the part");
    require(std::max(down.format(), up.format()) <= Format::kFloat32, "an adapter cannot be quantised");
    empty = false;
  }
  adapters_.erase(slot);
  if (!empty) adapters_[slot] = std::move(adapter);
}

}  // namespace headrace
