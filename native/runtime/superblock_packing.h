// Packs weights in the superblock formats, whose layouts kernels/superblock_layout.h describes.
#pragma once

#include <memory>
#include <span>

#include "kernels/kernels.h"

namespace headrace {

// A codebook as the kernels read it. An entry has its weights in the places that a line gives them.
struct Codebook {
  // `magnitudes` is [entries, weights_per_entry], and holds each weight's index into the format's magnitudes.
  Codebook(std::span<const std::uint8_t> magnitudes, Index weights_per_entry);

  CodebookRow rows[256] = {};
};

// The row-major arrays of a `Quantized` with factors (see backends/quantized.py), possibly unaligned.
struct SuperblockMatrix {
  Format format;
  Index outputs, inputs;
  std::span<const std::byte> codes, signs, factors, scales, offsets;
  std::shared_ptr<const Codebook> codebook;

  void check() const;

  // The following need a matrix that has passed `check`.
  Superblocks superblocks() const;
  Index panel_bytes(Index lanes) const;
  // Writes one output to its lane of a panel, for a kernel that multiplies it by `operand`.
  void pack_row(Index row, Operand operand, std::byte* panel, Index lane, Index lanes) const;
};

}  // namespace headrace
