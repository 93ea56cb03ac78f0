#include "runtime/superblock_packing.h"

#include <bit>
#include <cstring>

#include "kernels/superblock_layout.h"
#include "runtime/common.h"

namespace headrace {
namespace {

using Word = std::uint32_t;
constexpr Index kWordBytes = sizeof(Word);

SuperblockLayout layout_of(Format format) {
  return kSuperblockLayouts[static_cast<int>(format) - static_cast<int>(kFirstSuperblockFormat)];
}

// These three return sizes for one output and one block: of its codes and its factors as they arrive, and once packed.
Index code_bytes(SuperblockLayout layout) { return layout.indexes ? layout.indexes * 2 : kBlockDepth; }
Index factor_bytes(SuperblockLayout layout) { return layout.factor == Factor::kFloat16 ? 2 : layout.factors; }
Index packed_bytes(SuperblockLayout layout) {
  return layout.lines * kWordBytes + layout.indexes + (layout.high_bits > 0) + layout.factor_planes;
}

Index superblocks_per_row(const SuperblockMatrix& matrix) {
  return std::ssize(matrix.scales) / kWordBytes / matrix.outputs;
}

// Returns the lowest bit of the nibble that a line has for one of its eight inputs.
constexpr int nibble_of(int input) { return input % 4 * 8 + input / 4 * 4; }

// Writes one output's share of consecutive lines and planes.
struct LaneWriter {
  std::byte* at;
  Index lane, lanes;

  void write(const void* value, Index bytes) {
    std::memcpy(at + lane * bytes, value, bytes);
    at += lanes * bytes;
  }

  void write_line(Word word) { write(&word, sizeof word); }
  void write_plane(std::uint8_t byte) { write(&byte, 1); }
};

void pack_codes(const std::byte* codes, int bits, Operand operand, LaneWriter& writer) {
  Word words[8], lines[4];
  std::memcpy(words, codes, sizeof words);
  for (Word& word : words) {
    word &= 0x01010101u * ((1 << bits) - 1);
    if (operand == Operand::kInt16) word = (word & 0xFF0000FFu) | (word << 8 & 0xFF0000u) | (word >> 8 & 0xFF00u);
  }
  for (int i = 0; i < 4; ++i) lines[i] = words[2 * i] | words[2 * i + 1] << 4;
  for (int i = 0; i < bits; ++i) {
    writer.write_line(bits == 4   ? lines[i]
                      : bits == 3 ? lines[i] | (lines[3] >> i & 0x11111111u) << 3
                                  : lines[2 * i] | lines[2 * i + 1] << 2);
  }
}

void pack_indexes(const std::byte* codes, const std::byte* signs, SuperblockLayout layout, LaneWriter& writer) {
  Word line = 0;
  for (int i = 0; i < 4; ++i) {
    // The multiplication moves each of four bits to the bottom of its own byte.
    const auto spread = [](Word four) { return four * 0x00204081u & 0x01010101u; };
    const Word eight = std::to_integer<Word>(signs[i]);
    line |= (spread(eight & 15) | spread(eight >> 4) << 4) << i;
  }
  writer.write_line(line);
  Word high = 0;
  for (int i = 0; i < layout.indexes; ++i) {
    writer.write(codes + 2 * i, 1);
    high |= std::to_integer<Word>(codes[2 * i + 1]) << i * layout.high_bits;
  }
  if (layout.high_bits) writer.write_plane(high);
}

void pack_factors(const std::byte* factors, SuperblockLayout layout, LaneWriter& writer) {
  if (layout.factor == Factor::kFloat16) return writer.write(factors, 2);
  if (layout.factors > layout.factor_planes)
    return writer.write_plane(std::to_integer<std::uint8_t>(factors[0] | factors[1] << 4));
  for (int i = 0; i < layout.factors; ++i) writer.write(factors + i, 1);
}

}  // namespace

Codebook::Codebook(std::span<const std::uint8_t> magnitudes, Index weights_per_entry) {
  require((weights_per_entry == 4 || weights_per_entry == 8) && std::ssize(magnitudes) <= 1024 * weights_per_entry,
          "a codebook has at most 1024 entries, of 4 or 8 weights");
  const Index bits = 16 / weights_per_entry;  // half of a weight's nibble or byte
  for (Index i = 0; i < std::ssize(magnitudes); ++i) {
    const Index entry = i / weights_per_entry, shift = nibble_of(i % weights_per_entry) + entry / 256 % 2 * bits;
    rows[entry % 256][entry / 512] |= (magnitudes[i] & (bits == 2 ? 3u : 7u)) << shift;
  }
}

void SuperblockMatrix::check() const {
  require(format >= kFirstSuperblockFormat, "this format has no superblocks");
  require(outputs > 0 && inputs > 0 && inputs % kBlockDepth == 0, "a quantized matrix needs a multiple of 32 inputs");
  const SuperblockLayout layout = layout_of(format);
  const Index row_blocks = inputs / kBlockDepth, blocks = outputs * row_blocks, count = superblocks_per_row(*this);
  require(std::ssize(codes) == blocks * code_bytes(layout) && std::ssize(factors) == blocks * factor_bytes(layout) &&
              std::ssize(signs) == (layout.indexes ? blocks * kBlockDepth / 8 : 0) &&
              (codebook != nullptr) == (layout.indexes > 0),
          "a quantized matrix needs the codes, factors, signs and codebook of its scheme");
  require(count > 0 && std::ssize(scales) == outputs * count * kWordBytes &&
              offsets.size() == (layout.header_lines - 1) * scales.size(),
          "a quantized matrix needs a float32 scale for each superblock, and the offsets of its scheme");
  require(count == 1 || (row_blocks % count == 0 && std::has_single_bit<std::size_t>(row_blocks / count)),
          "a superblock must be a whole row, or a power-of-two number of blocks");
}

Superblocks SuperblockMatrix::superblocks() const {
  const std::size_t blocks = inputs / kBlockDepth / superblocks_per_row(*this);
  return {std::countr_zero(std::bit_ceil(blocks)), codebook ? codebook->rows : nullptr};
}

Index SuperblockMatrix::panel_bytes(Index lanes) const {
  const SuperblockLayout layout = layout_of(format);
  const Index header_bytes = superblocks_per_row(*this) * layout.header_lines * kWordBytes;
  return (header_bytes + inputs / kBlockDepth * packed_bytes(layout)) * lanes;
}

void SuperblockMatrix::pack_row(Index row, Operand operand, std::byte* panel, Index lane, Index lanes) const {
  const SuperblockLayout layout = layout_of(format);
  const Index count = superblocks_per_row(*this), size = inputs / kBlockDepth / count;
  LaneWriter writer{panel, lane, lanes};
  for (Index superblock = row * count; superblock < (row + 1) * count; ++superblock) {
    writer.write(&scales[superblock * kWordBytes], kWordBytes);
    if (!offsets.empty()) writer.write(&offsets[superblock * kWordBytes], kWordBytes);
    for (Index block = superblock * size; block < (superblock + 1) * size; ++block) {
      const std::byte* block_codes = &codes[block * code_bytes(layout)];
      layout.indexes ? pack_indexes(block_codes, &signs[block * kBlockDepth / 8], layout, writer)
                     : pack_codes(block_codes, layout.lines, operand, writer);
      pack_factors(&factors[block * factor_bytes(layout)], layout, writer);
    }
  }
}

}  // namespace headrace
