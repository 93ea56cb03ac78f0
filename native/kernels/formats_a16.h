// Decodes the A16 weight formats, which are multiplied by int16 activations. matmul.h defines code, panel, block and
// line. In short, a block holds the weights of 32 inputs for one vector of outputs, and each output has its own 32-bit
// lane.
//
// In this file a step is one iteration of the matmul's inner loop, not a forward pass. Step i multiplies inputs 2i and
// 2i + 1, so a block has 16 steps. The block stores their codes as follows, and then its scales and any offsets:
//
// With 8 bits, the steps follow one another, and each has two signed bytes for every output.
//
// With 4 bits, there are four lines (vectors), each of which covers four steps. Step i reads line `i / 4`. In each
// lane, input 2i is nibble `i % 4` of the lower 16 bits, and input 2i + 1 is the same nibble of the upper 16 bits.
#pragma once

#include "kernels/formats.h"

namespace headrace::HEADRACE_ISA {

constexpr int kA16Steps = kBlockDepth / 2;

template <Format kFormat>
struct A16 {
  using Block = Integers<kFormat>;

  static constexpr bool kOffsets = Block::kOffsets;
  static constexpr Index kBytes = Block::kBytes;

  // Returns the weights of inputs 2 * step and 2 * step + 1, as two int16 values in each output's lane.
  static HEADRACE_INLINE int16::Pairs step(const std::byte* block, int step) {
    if constexpr (Block::kBits == 8)
      return int16::read(reinterpret_cast<const std::int8_t*>(block) + step * int16::kCount);
    // The shift and the mask below move the step's two nibbles to bits 8 to 11 of their int16, which multiplies them by
    // 256. Codes with an offset are unsigned, and are then ready. Any other nibble is replaced by its signed value from
    // one of these tables, whose entries from 128 up are negative bytes written unsigned (255 is -1). MXFP4's E2M1
    // values are doubled to make them integers. Entry 0 is zero, so the lower byte of each int16 stays zero.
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
