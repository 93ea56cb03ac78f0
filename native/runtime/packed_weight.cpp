#include "runtime/packed_weight.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace headrace {
namespace {

using Word = std::uint32_t;
constexpr Index kWordBytes = sizeof(Word);

// Returns the size of one output's share of a block.
Index block_bytes(Layout layout) {
  return layout.depth * layout.bits / 8 + (layout.scales + layout.offsets) * layout.scale_bytes;
}

// Copies consecutive elements of `Bytes` bytes to places `stride` bytes apart. The last element may be partial.
template <Index Bytes>
void scatter(std::span<const std::byte> from, std::byte* to, Index stride) {
  const Index whole = std::ssize(from) / Bytes;
  for (Index i = 0; i < whole; ++i) std::memcpy(to + i * stride, from.data() + i * Bytes, Bytes);
  std::ranges::copy(from.subspan(whole * Bytes), to + whole * stride);
}

// Packs one output's block of 32 codes, in place. The codes arrive one to a byte, and leave in the first `bits` words,
// in the layout that `Integers::codes` in kernels/formats.h reads.
void pack_codes(Word (&words)[8], Index bits) {
  if (bits == 8) return;
  const Index high_bits = bits - 4;
  const Word high_mask = 0x01010101u * ((1 << high_bits) - 1);
  Word packed[8] = {};
  for (Index step = 0; step < 8; ++step) {
    packed[step / 2] |= (words[step] & 0x0F0F0F0Fu) << step % 2 * 4;
    packed[4 + step * high_bits / 8] |= (words[step] >> 4 & high_mask) << step * high_bits % 8;
  }
  std::ranges::copy(packed, words);
}

// Like `pack_codes`, but for the layout that kernels/formats_a16.h describes. Integer codes without an offset also have
// their top bit flipped, which subtracts the zero point and makes them signed.
void pack_codes_a16(Word (&words)[8], Format format) {
  const Word sign = format == Format::kInt8A16 ? 0x80808080u : format == Format::kInt4A16 ? 0x08080808u : 0;
  for (Word& word : words) word ^= sign;
  if (format == Format::kInt8A16) return;
  // Moves the codes of four consecutive inputs from their bytes to bits 0, 16, 4 and 20, so that the even inputs are in
  // the lower half of the word and the odd inputs in the upper half.
  const auto pack_nibbles = [](Word codes) {
    return (codes & 0xF) | (codes << 8 & 0xF0000) | (codes >> 12 & 0xF0) | (codes >> 4 & 0xF00000);
  };
  for (Index line = 0; line < 4; ++line)
    words[line] = pack_nibbles(words[2 * line]) | pack_nibbles(words[2 * line + 1]) << 8;
}

void pack_integers(const HostMatrix& source, Index row, std::byte* panel, Index lane, Index lanes) {
  const Layout layout = layout_of(source.format);
  const Index blocks = source.inputs / layout.depth;
  for (Index block = row * blocks; block < (row + 1) * blocks; ++block, panel += block_bytes(layout) * lanes) {
    Word words[8];
    std::memcpy(words, &source.values[block * layout.depth], sizeof words);
    source.format >= Format::kInt8A16 ? pack_codes_a16(words, source.format) : pack_codes(words, layout.bits);
    const auto codes = std::as_bytes(std::span(words, layout.bits));
    if (source.format == Format::kInt8A16) {
      scatter<2>(codes, panel + lane * 2, lanes * 2);
    } else {
      scatter<kWordBytes>(codes, panel + lane * kWordBytes, lanes * kWordBytes);
    }
    std::byte* halves = panel + layout.bits * lanes * kWordBytes + lane * 2;
    scatter<2>(source.scales.subspan(block * layout.scales * 2, layout.scales * 2), halves, lanes * 2);
    if (layout.offsets) scatter<2>(source.offsets.subspan(block * 2, 2), halves + layout.scales * lanes * 2, 0);
  }
}

void pack_fp8(const HostMatrix& source, Index row, std::byte* panel, Index lane, Index lanes) {
  const Layout layout = layout_of(source.format);
  const Index blocks = source.inputs / layout.depth;
  for (Index block = row * blocks; block < (row + 1) * blocks; ++block, panel += block_bytes(layout) * lanes) {
    scatter<1>(source.values.subspan(block * layout.depth, layout.depth), panel + lane, lanes);
    std::memcpy(panel + layout.depth * lanes + lane * kWordBytes, &source.scales[block * kWordBytes], kWordBytes);
  }
}

void pack_row(const HostMatrix& source, Index row, std::byte* panel, Index lane, Index lanes) {
  const Layout layout = layout_of(source.format);
  if (layout.scale_bytes == sizeof(float)) return pack_fp8(source, row, panel, lane, lanes);
  if (layout.scales) return pack_integers(source, row, panel, lane, lanes);
  const Index row_bytes = source.inputs * layout.bits / 8;
  const auto values = source.values.subspan(row * row_bytes, row_bytes);
  if (source.format == Format::kFloat16) return scatter<2>(values, panel + lane * 2, lanes * 2);
  scatter<kWordBytes>(values, panel + lane * kWordBytes, lanes * kWordBytes);
}

void require_quantized_sizes(Format format, Index outputs, Index inputs, Index codes, Index scales, Index offsets) {
  const Layout layout = layout_of(format);
  require(inputs % layout.depth == 0, "a quantized matrix needs a multiple of 32 inputs, and whole blocks");
  const Index blocks = outputs * inputs / layout.depth;
  require(codes == outputs * inputs && scales == blocks * layout.scales && offsets == blocks * layout.offsets,
          "a quantized matrix needs a code for each weight, and the scales and offsets of its scheme");
}

}  // namespace

Layout layout_of(Format format) {
  require(format < kFirstSuperblockFormat, "a superblock format needs its factors");
  return kLayouts[static_cast<int>(format)];
}

void HostMatrix::check() const {
  require(inputs > 0 && outputs > 0, "a matrix must not be empty");
  if (const Layout layout = layout_of(format); layout.scales) {
    return require_quantized_sizes(format, outputs, inputs, std::ssize(values), std::ssize(scales) / layout.scale_bytes,
                                   std::ssize(offsets) / layout.scale_bytes);
  }
  require(std::ssize(values) == outputs * inputs * layout_of(format).bits / 8, "a matrix's bytes do not fit its shape");
}

void quantize(const Kernels& kernels, const HostMatrix& source, Format format, std::span<std::uint8_t> codes,
              std::span<Half> scales, std::span<Half> offsets) {
  source.check();
  require(!layout_of(source.format).scales, "the matrix is already quantized");
  require(format >= Format::kInt8 && format <= Format::kInt4Offset, "weights are quantized only to integers");
  require_quantized_sizes(format, source.outputs, source.inputs, std::ssize(codes), std::ssize(scales),
                          std::ssize(offsets));
  const Index row_bytes = std::ssize(source.values) / source.outputs;
  std::vector<float> weights(source.inputs);
  for (Index row = 0; row < source.outputs; ++row) {
    kernels.widen(source.format, &source.values[row * row_bytes], source.inputs, weights.data());
    const auto row_of = [&](auto all) { return all.data() + row * (std::ssize(all) / source.outputs); };
    kernels.quantize({weights.data(), source.inputs, format, row_of(codes), row_of(scales), row_of(offsets)});
  }
}

PackedWeight::PackedWeight(Device& device, HostMatrix source)
    : kernels_(&device.kernels), format_(source.format), inputs_(source.inputs), outputs_(source.outputs) {
  source.check();
  if (format_ == Format::kInt8 && kernels_->matmul_config(format_).operand == Operand::kInt16)
    source.format = format_ = Format::kInt8A16;
  const Layout layout = layout_of(format_);
  const Index lanes = kernels_->lanes;
  panel_bytes_ = ceil_div(inputs_, layout.depth) * block_bytes(layout) * lanes;
  allocate_memory(device);
  for (Index row = 0; row < outputs_; ++row) {
    pack_row(source, row, data_.get() + row / lanes * panel_bytes_, row % lanes, lanes);
  }
}

PackedWeight::PackedWeight(Device& device, const SuperblockMatrix& source)
    : kernels_(&device.kernels),
      format_(source.format),
      inputs_(source.inputs),
      outputs_(source.outputs),
      codebook_(source.codebook) {
  source.check();
  const Index lanes = kernels_->lanes;
  const Operand operand = kernels_->matmul_config(format_).operand;
  superblocks_ = source.superblocks();
  panel_bytes_ = source.panel_bytes(lanes);
  allocate_memory(device);
  for (Index row = 0; row < outputs_; ++row)
    source.pack_row(row, operand, data_.get() + row / lanes * panel_bytes_, row % lanes, lanes);
}

bool PackedWeight::same_layout(const PackedWeight& other) const {
  return kernels_ == other.kernels_ && format_ == other.format_ && inputs_ == other.inputs_ &&
         outputs_ == other.outputs_ && superblocks_.shift == other.superblocks_.shift && codebook_ == other.codebook_;
}

void PackedWeight::read_row(Index row, float* output) const {
  kernels_->unpack_row(format_, superblocks_, panel(row / kernels_->lanes), row % kernels_->lanes, inputs_, output);
}

std::span<std::byte> PackedWeight::memory() const {
  require(data_ != nullptr, "the weights' memory has been released");
  return {data_.get(), static_cast<std::size_t>(panel_count() * panel_bytes_)};
}

}  // namespace headrace
