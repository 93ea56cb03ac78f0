#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/device.h"

namespace headrace {

class Vector {
 public:
  explicit Vector(std::span<const float> values);

  const float* data() const { return values_.data(); }
  Index size() const { return std::ssize(values_) - kSlack; }

 private:
  std::vector<float> values_;
};

// A row-major [rows, inputs] array as a checkpoint holds it, perhaps unaligned.
struct HostMatrix {
  const std::byte* data;
  Index rows, row_bytes;
};

// Weights packed into the panels that the device's kernels read.
class Matrix {
 public:
  // Stacks the parts along their outputs. If `gated`, they are the gate and up.
  Matrix(Device& device, Format format, const std::vector<HostMatrix>& parts, bool gated);

  Index inputs() const { return inputs_; }
  Index outputs() const { return outputs_; }
  bool gated() const { return gated_; }
  bool packed_for(const Kernels& kernels) const { return kernels.lanes == lanes_; }

  Panels panels() const { return {data_.get(), format_, inputs_}; }
  Index panel_count() const { return ceil_div(outputs_, gated_ ? lanes_ : 2 * lanes_); }
  Index panel_bytes() const { return inputs_ * 2 * lanes_ * element_bytes(); }

 private:
  Index element_bytes() const { return format_ == Format::kFloat32 ? 4 : 2; }
  const std::byte* source_of(const std::vector<HostMatrix>& parts, Index panel, Index column) const;
  template <class Element>
  void pack(const std::vector<HostMatrix>& parts, Index panel);

  Format format_;
  bool gated_;
  Index lanes_, inputs_ = 0, outputs_ = 0;
  std::shared_ptr<std::byte> data_;
};

}  // namespace headrace
