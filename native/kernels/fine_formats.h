// How the fine formats are read. A step gives two inputs of each output, as 16-bit whole numbers.
#pragma once

#include "kernels/formats.h"

namespace headrace::HEADRACE_ISA {

constexpr int kFineSteps = kBlockDepth / 2;

template <Format kFormat>
struct Fine {
  using Block = Integers<kFormat>;

  static constexpr bool kOffsets = Block::kOffsets;
  static constexpr Index kBytes = Block::kBytes;

  static HEADRACE_INLINE shorts::Pairs step(const std::byte* block, int step) {
    if constexpr (Block::kBits == 8)
      return shorts::read(reinterpret_cast<const std::int8_t*>(block) + step * shorts::kCount);
    // A nibble goes to its number's upper byte, where a signed byte can stand. The lower byte stays zero.
    static constexpr std::uint8_t kHalves[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244};
    static constexpr std::uint8_t kSigned[16] = {0, 1, 2, 3, 4, 5, 6, 7, 248, 249, 250, 251, 252, 253, 254, 255};
    const Bits line = Bits(load(block + step / 4 * kLineBytes));
    const int bit = step % 4 * 4;
    const Ints nibbles = Ints((bit < 8 ? line << (8 - bit) : line >> (bit - 8)) & 0x0F000F00u);
    return shorts::Pairs(kOffsets ? nibbles : look_up(kFormat == Format::kMxfp4 ? kHalves : kSigned, nibbles));
  }

  static HEADRACE_INLINE Floats scale(const std::byte* block) {
    return Block::scale(block, 0) * (Block::kBits == 8 ? 1 : kFormat == Format::kMxfp4 ? 0x1p-9f : 0x1p-8f);
  }

  static HEADRACE_INLINE Floats offset(const std::byte* block) { return Block::offset(block); }
};

template <class Body>
HEADRACE_INLINE void with_fine_format(Format format, Body body) {
  if (format == Format::kInt8Fine) return body(Fine<Format::kInt8Fine>{});
  if (format == Format::kInt4Fine) return body(Fine<Format::kInt4Fine>{});
  if (format == Format::kInt4OffsetFine) return body(Fine<Format::kInt4OffsetFine>{});
  if (format == Format::kMxfp4) return body(Fine<Format::kMxfp4>{});
}

}  // namespace headrace::HEADRACE_ISA
