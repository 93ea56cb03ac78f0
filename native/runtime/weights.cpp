#include "runtime/weights.h"

#include <algorithm>

namespace headrace {

Vector::Vector(std::span<const float> values) : values_(values.size() + kPadding) { assign(0, values); }

void Vector::assign(Index start, std::span<const float> values) {
  require_below(start, size() - std::ssize(values) + 1, "the start of a vector's part");
  std::ranges::copy(values, values_.begin() + start);
}

Matrix::Matrix(std::vector<PackedWeightRef> parts, bool gated) : parts_(std::move(parts)), gated_(gated) {
  require(!parts_.empty() && std::ranges::count(parts_, nullptr) == 0, "a matrix needs at least one part");
  require(!gated || (parts_.size() == 2 && parts_[0]->outputs() == parts_[1]->outputs()),
          "gate and up must have one shape");
  for (const PackedWeightRef& part : parts_) {
    require(part->inputs() == inputs(), "the parts of a matrix must have the same number of inputs");
    columns_ += part->outputs();
  }
}

std::span<const MatmulPass> Matrix::passes() const {
  static constexpr MatmulPass kOne[] = {MatmulPass::kOnly}, kTwo[] = {MatmulPass::kUp, MatmulPass::kGate};
  if (gated_ && !parts_[0]->same_layout(*parts_[1])) return kTwo;
  return kOne;
}

void Matrix::read_row(Index row, float* output) const {
  auto part = parts_.begin();
  while (row >= (*part)->outputs()) row -= (*part++)->outputs();
  (*part)->read_row(row, output);
}

void Matrix::swap_part(Index index, PackedWeight& other) {
  require_below(index, std::ssize(parts_), "part");
  require(other.same_layout(*parts_[index]), "a part's replacement must have its shape and its format");
  std::swap(*parts_[index], other);
}

const LoraAdapter* Matrix::adapter(Index slot) const {
  const auto found = adapters_.find(slot);
  return found == adapters_.end() ? nullptr : &found->second;
}

void Matrix::set_adapter(Index slot, LoraAdapter adapter) {
  require(slot > 0 && adapter.size() == parts_.size(), "an adapter needs a slot from 1, and an entry for each part");
  bool empty = true;
  for (std::size_t i = 0; i < adapter.size(); ++i) {
    if (!adapter[i]) continue;
    const PackedWeight &lora_a = *adapter[i]->lora_a, &lora_b = *adapter[i]->lora_b;
    require(
        lora_a.inputs() == inputs() && lora_a.outputs() == lora_b.inputs() && lora_b.outputs() == parts_[i]->outputs(),
        "an adapter's shape does not match the part");
    require(std::max(lora_a.format(), lora_b.format()) <= Format::kFloat32, "an adapter cannot be quantized");
    empty = false;
  }
  adapters_.erase(slot);
  if (!empty) adapters_[slot] = std::move(adapter);
}

}  // namespace headrace
