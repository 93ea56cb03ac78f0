#include "runtime/weights.h"

#include <algorithm>
#include <cstring>

namespace headrace {

Vector::Vector(std::span<const float> values) : values_(values.size() + kSlack) {
  std::copy(values.begin(), values.end(), values_.begin());
}

Matrix::Matrix(Device& device, Format format, const std::vector<HostMatrix>& parts, bool gated)
    : format_(format), gated_(gated), lanes_(device.kernels.lanes) {
  require(!parts.empty(), "a matrix needs at least one part");
  require(!gated || (parts.size() == 2 && parts[0].rows == parts[1].rows), "gate and up must have one shape");
  inputs_ = parts[0].row_bytes / element_bytes();
  for (const HostMatrix& part : parts) {
    require(part.row_bytes == inputs_ * element_bytes(), "the parts of a matrix must have the same number of inputs");
    outputs_ += part.rows;
  }
  if (gated) outputs_ /= 2;
  require(inputs_ > 0 && outputs_ > 0, "a matrix must not be empty");
  data_ = device.arena.allocate(panel_count() * panel_bytes());
  device.pool.run(panel_count(), [&](Index panel, int) {
    format == Format::kFloat32 ? pack<std::uint32_t>(parts, panel) : pack<std::uint16_t>(parts, panel);
  });
}

// The row that becomes a panel's column, or null past the last output.
const std::byte* Matrix::source_of(const std::vector<HostMatrix>& parts, Index panel, Index column) const {
  Index row = gated_ ? panel * lanes_ + column % lanes_ : panel * 2 * lanes_ + column;
  if (row >= outputs_) return nullptr;
  auto part = parts.begin() + (gated_ ? column / lanes_ : 0);
  while (row >= part->rows) row -= (part++)->rows;
  return part->data + row * part->row_bytes;
}

template <class Element>
void Matrix::pack(const std::vector<HostMatrix>& parts, Index panel) {
  constexpr Index kDepthInCache = 128;
  const Index width = 2 * lanes_;
  Element* lines = reinterpret_cast<Element*>(data_.get() + panel * panel_bytes());
  for (Index start = 0; start < inputs_; start += kDepthInCache) {
    const Index end = std::min(start + kDepthInCache, inputs_);
    for (Index column = 0; column < width; ++column) {
      const std::byte* source = source_of(parts, panel, column);
      if (!source) continue;
      const Index slot = format_ == Format::kBfloat16 ? column % lanes_ * 2 + column / lanes_ : column;
      for (Index i = start; i < end; ++i) {
        std::memcpy(lines + i * width + slot, source + i * sizeof(Element), sizeof(Element));
      }
    }
  }
}

}  // namespace headrace
