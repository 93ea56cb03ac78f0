#pragma once

#include <memory>
#include <span>

#include "runtime/device.h"
#include "runtime/superblock_packing.h"

namespace headrace {

// Throws for a superblock format, which has no `Layout`.
Layout layout_of(Format format);

// A row-major [outputs, inputs] array as a checkpoint stores it, possibly unaligned. Quantized codes take a byte each.
struct HostMatrix {
  Format format;
  Index outputs, inputs;
  std::span<const std::byte> values, scales, offsets;

  void check() const;
};

// Writes a scale (and offset) for each block of `source`'s rows, and a code for each weight.
void quantize(const Kernels& kernels, const HostMatrix& source, Format format, std::span<std::uint8_t> codes,
              std::span<Half> scales, std::span<Half> offsets);

// One tensor of a checkpoint, packed into the panels that a device's kernels read (see kernels/matmul.h).
//
// Packing runs on the calling thread, because the thread pool may be running steps.
class PackedWeight {
 public:
  PackedWeight(Device& device, HostMatrix source);
  PackedWeight(Device& device, const SuperblockMatrix& source);

  Format format() const { return format_; }
  Superblocks superblocks() const { return superblocks_; }
  Index inputs() const { return inputs_; }
  Index outputs() const { return outputs_; }
  bool packed_for(const Kernels& kernels) const { return &kernels == kernels_; }
  bool same_layout(const PackedWeight& other) const;

  Index panel_count() const { return ceil_div(outputs_, kernels_->lanes); }
  Index panel_bytes() const { return panel_bytes_; }
  const std::byte* panel(Index index) const { return memory().data() + index * panel_bytes_; }
  void read_row(Index row, float* output) const;

  // Offloading uses these three. After `free_memory`, any access to the weights throws. After `allocate_memory`, the
  // caller must write the packed bytes back.
  std::span<std::byte> memory() const;
  void free_memory() { data_.reset(); }
  void allocate_memory(Device& device) { data_ = device.arena.allocate(panel_count() * panel_bytes_); }

 private:
  const Kernels* kernels_;
  Format format_;
  Index inputs_, outputs_, panel_bytes_;
  Superblocks superblocks_{};
  std::shared_ptr<const Codebook> codebook_;  // owns what `superblocks_` points to
  std::shared_ptr<std::byte> data_;
};

}  // namespace headrace
