// Decodes the A16 weight formats, whose activations are int16. Each step yields two int16 weights for each output.
#pragma once

#include "kernels/formats.h"

namespace headrace::HEADRACE_ISA {

constexpr int kA16Steps = kBlockDepth / 2;

template <Format kFormat>
struct A16 {
  using Block = Integers<kFormat>;

  static constexpr bool kOffsets = Block::kOffsets;
  static constexpr Index kBytes = Block::kBytes;

  static HEADRACE_INLINE int16::Pairs step(const std::byte* block, int step) {
    if constexpr (Block::kBits == 8)
      return int16::read(reinterpret_cast<const std::int8_t*>(block) + step * int16::kCount);
    // Each nibble moves to the upper byte of its int16, where a signed byte from a table can replace it. The lower byte
    // stays zero.
    static constexpr std::uint8_t kDoubledE2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244};
    static constexpr std::uint8_t kSigned[16] = {0, 1, 2, 3, 4, 5, 6, 7, 248, 249, 250, 251, 252, 253, 254, 255};
    const Bits line = Bits(load(block + step / 4 * kLineBytes));
    const int bit = step % 4 * 4;
    const Ints nibbles = Ints((bit < 8 ? line << (8 - bit) : line >> (bit - 8)) & 0x0F000F00u);
    return int16::Pairs(kOffsets ? nibbles : look_up(kFormat == Format::kMxfp4 ? kDoubledE2m1 : kSigned, nibbles));
  }

  // `step` returns 4-bit weights times 256, and doubles MXFP4 weights once more. The scale divides those factors out.
  static HEADRACE_INLINE Floats scale(const std::byte* block) {
    return Block::scale(block, 0) * (Block::kBits == 8 ? 1 : kFormat == Format::kMxfp4 ? 0x1p-9f : 0x1p-8f);
  }

  static HEADRACE_INLINE Floats offset(const std::byte* block) { return Block::offset(block); }
};

template <class Body>
HEADRACE_INLINE void with_a16_format(Format format, Body body) {
  if (format == Format::kInt8A16) return body(A16<Format::kInt8A16>{});
  if (format == Format::kInt4A16) return body(A16<Format::kInt4A16>{});
  if (format == Format::kInt4OffsetA16) return body(A16<Format::kInt4OffsetA16>{});
  if (format == Format::kMxfp4) return body(A16<Format::kMxfp4>{});
}

}  // namespace headrace::HEADRACE_ISA
