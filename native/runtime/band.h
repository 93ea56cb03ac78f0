#pragma once

#include <memory>
#include <span>

#include "runtime/device.h"

namespace headrace {

// A row-major [outputs, inputs] array as a checkpoint holds it, perhaps unaligned. Codes take a byte each.
struct HostMatrix {
  Format format;
  Index outputs, inputs;
  std::span<const std::byte> values, scales, offsets;

  void check() const;
};

// Fills one scale (and offset) for each block of `source`'s rows, and a code for each weight.
void quantize(const Kernels& kernels, const HostMatrix& source, Format format, std::span<std::uint8_t> codes,
              std::span<Half> scales, std::span<Half> offsets);

// One tensor of a checkpoint, packed into the panels that a device's kernels read.
//
// Packing stays on the calling thread, because the pool's may be running steps.
class Band {
 public:
  Band(Device& device, HostMatrix source);

  Format format() const { return format_; }
  Index inputs() const { return inputs_; }
  Index outputs() const { return outputs_; }
  bool packed_for(const Kernels& kernels) const { return &kernels == kernels_; }
  bool stands_in_for(const Band& other) const;

  Index panel_count() const { return ceil_div(outputs_, kernels_->lanes); }
  Index panel_bytes() const { return panel_bytes_; }
  const std::byte* panel(Index index) const { return memory().data() + index * panel_bytes_; }
  void read_row(Index row, float* output) const;

  // Between `drop` and `renew` it has no memory, and every use throws. Then its bytes must be written back.
  std::span<std::byte> memory() const;
  void drop() { data_.reset(); }
  void renew(Device& device) { data_ = device.arena.allocate(panel_count() * panel_bytes_); }

 private:
  const Kernels* kernels_;
  Format format_;
  Index inputs_, outputs_, panel_bytes_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace headrace
