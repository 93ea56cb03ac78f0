// The packed weight layouts, and the arguments of the matmul kernels.
//
// A matmul computes activations [rows, inputs] times the transpose of weights [outputs, inputs]. The weights are packed
// at load time into panels, each of which holds as many outputs as a vector has lanes. The activations are converted at
// each call into tiles of a few rows. The innermost kernel multiplies one tile by two panels, and keeps the sums in
// registers.
//
// A code is a quantized weight as it is stored, before its scale and its zero point or offset are applied.
#pragma once

#include "kernels/types.h"

namespace headrace {

enum class Format {
  kBfloat16,
  kFloat16,
  kFloat32,
  kInt8,
  kInt6,
  kInt5,
  kInt4,
  kInt5Offset,
  kInt4Offset,
  kFp8,
  kFp8By32,
  // The A16 formats, whose activations are rounded to int16 instead of int8.
  kInt8A16,
  kInt4A16,
  kInt4OffsetA16,
  kMxfp4,
  // The superblock formats, which have no `Layout`. superblock_layout.h describes them.
  kQ2K,
  kQ3K,
  kIq4Xs,
  kIq4Nl,
  kGgufMxfp4,
  kNvfp4,
  kIq2Xxs,
  kIq2,  // IQ2_XS and IQ2_S, which differ only in their codebooks
  kIq3Xxs,
  kIq3S,
};
constexpr Format kFirstSuperblockFormat = Format::kQ2K;

enum class GatedActivation { kNone, kSilu, kGeluTanh, kClamped };

// Packed weights are divided into panels of one vector of outputs, and each panel into blocks along the inputs. A block
// consists of lines, which hold four bytes for each output:
//   float32   One input.
//   bfloat16  Two inputs, side by side in each lane.
//   float16   Two inputs, one after the other.
//   integers  Four inputs. Below 8 bits, 4 lines hold the low nibbles of 8 steps, and 1 or 2 more hold the high bits.
//             The block's scales and then its offsets follow, in float16.
//   A16       Four 8-bit inputs, as two pairs one after the other; or eight 4-bit inputs, with the even ones in the
//             low half of a lane. Integers without offsets are signed. Scales and offsets follow, as above.
//   fp8       Four inputs, one after the other. A last line holds the block's scales, in float32.
struct Layout {
  Index bits;     // the bits in one weight
  Index depth;    // the number of inputs in a block
  Index scales;   // the number of scales that each output has in a block; 0 if not quantized
  Index offsets;  // the number of offsets that each output has in a block
  Index scale_bytes = 2;
};

constexpr Index kBlockDepth = 32;
// The layout of each `Format`, in the order of the enum.
constexpr Layout kLayouts[] = {
    {16, 8, 0, 0},    {16, 4, 0, 0}, {32, 4, 0, 0}, {8, 32, 1, 0}, {6, 32, 2, 0},
    {5, 32, 1, 0},    {4, 32, 1, 0}, {5, 32, 1, 1}, {4, 32, 1, 1}, {8, 128, 1, 0, 4},
    {8, 32, 1, 0, 4}, {8, 32, 1, 0}, {4, 32, 1, 0}, {4, 32, 1, 1}, {4, 32, 1, 0},
};

// A codebook has a row for each value of an index's low byte, so that a kernel can load the row straight away. The row
// holds the up to four entries that the other bits choose from, with a nibble or a byte for each weight of an entry.
// In each word, one entry has the lower half of those nibbles or bytes, and another the upper half.
using CodebookRow = std::uint32_t[2];

// What a kernel needs, besides the format, to read weights in a superblock format.
struct Superblocks {
  int shift;                    // a superblock has 2^shift blocks, or is a row that has fewer
  const CodebookRow* codebook;  // null if the format has none
};

// The format that activations have in a matmul. Each row is converted alone, so it never depends on the batch.
enum class Operand { kFloat32, kBfloat16, kInt8, kInt16 };

// kBlockDepth activations of one row, quantized to int8. The sums let a kernel correct for the weights' offset or zero
// point once for each block.
struct Int8Block {
  std::int8_t values[kBlockDepth];
  float scale;
  float sum;                           // the sum of the values, times the scale
  std::int32_t neg_half_sum, neg_sum;  // the negated sums of the first half of the values, and of all
};

struct Int16Block {
  std::int16_t values[kBlockDepth];  // 15 bits each, so that a block's dot product fits in 32 bits
  float scale;
  float sum;  // the sum of the activations before they were rounded
};

// The size of kBlockDepth inputs, for each `Operand`.
constexpr Index kOperandBytes[] = {4 * kBlockDepth, 2 * kBlockDepth, sizeof(Int8Block), sizeof(Int16Block)};
constexpr Index kMaxTileRows = 8;

struct MatmulConfig {
  Operand operand;
  Index tile_rows;
};

// The arguments of `prepare`, which converts one tile's activation rows to `operand`. The output holds the first block
// of inputs of every row, then the second block of every row, and so on.
struct PrepareTask {
  const float* rows[kMaxTileRows];
  Index count, width;  // the number of rows, and the number of inputs in each
  Operand operand;
  std::byte* output;
};

// The activation rows of a matmul, after `prepare` has converted them. Tile `t` begins at row `rows * t / tiles`. The
// rows are divided evenly between the tiles, because a last tile with very few rows would be slow.
struct Tiles {
  std::byte* data;
  Index rows, tiles, row_bytes;
};

// A strip is a series of panels that are contiguous in memory, with the output columns that they produce.
struct Strip {
  const std::byte* panels;
  Index column, end_column;
};

// A gate and an up projection of different formats cannot share a tile, so they take a pass each. The first pass writes
// the up projection to the output, and the second multiplies it there by the activated gate.
enum class MatmulPass { kOnly, kUp, kGate };

// Multiplies a range of tiles by a range of panels. The weights come as two strips, and a tile multiplies one panel of
// each at a time. In a gated matmul, the strips are the gate and the up projection, so the activation can be applied at
// once. Otherwise, and in a gated matmul of two passes, they are the two halves of one weight.
struct MatmulTask {
  Tiles input;
  Index first_tile, end_tile;
  Format format;
  Superblocks superblocks;
  Index panel_bytes;
  Strip strips[2];  // the two strips, of which the second may be one panel shorter
  Index first_panel, end_panel;
  MatmulPass pass;
  GatedActivation activation;      // a gated matmul of one pass writes only the first strip's columns
  const float* bias;               // the bias of each column, or null
  const float* const* lora_terms;  // null, or each row's LoRA term (or null), added before the activation
  Rows residual;                   // the rows to add, which may be the output; `data` is null for none
  Rows output;
};

// Quantizes one row. With offsets, a weight is scale * code + offset; without, scale * (code - 2^(bits - 1)).
struct QuantizeTask {
  const float* weights;
  Index count;
  Format format;
  std::uint8_t* codes;
  Half *scales, *offsets;
};

}  // namespace headrace
