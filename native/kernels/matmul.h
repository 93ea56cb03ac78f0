// What the kernels that multiply by weights are given.
#pragma once

#include "kernels/basics.h"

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
  // The fine formats, whose activations keep 15 bits.
  kInt8Fine,
  kInt4Fine,
  kInt4OffsetFine,
  kMxfp4,
};
enum class Activation { kNone, kSilu, kGeluTanh, kClamped };

// Weights are cut into panels of one vector of outputs, and a panel into blocks along the inputs. A block is made of
// lines, which give each output four bytes:
//   float32   one input to a line
//   bfloat16  two inputs, side by side in each lane
//   float16   two inputs, one after the other
//   integers  four inputs. Below 8 bits, 4 lines hold the low nibbles of 8, and 1 or 2 more hold the bits above.
//             Then come the block's scales, and its offsets, in float16.
//   fine      four inputs of 8 bits, as two pairs one after the other; or eight of 4 bits, the even ones in a lane's
//   low
//             half and the odd ones above. Integers without offsets are signed. Scales and offsets follow, as above.
//   fp8       four inputs, one after the other. A last line holds the block's scales, in float32.
struct Layout {
  Index bits;
  Index depth;    // the inputs in a block
  Index scales;   // for each output of a block; 0 if not quantised
  Index offsets;  // likewise
  Index scale_bytes = 2;
};

constexpr Index kBlockDepth = 32;
constexpr Layout kLayouts[] = {
    {16, 8, 0, 0},    {16, 4, 0, 0}, {32, 4, 0, 0}, {8, 32, 1, 0}, {6, 32, 2, 0},
    {5, 32, 1, 0},    {4, 32, 1, 0}, {5, 32, 1, 1}, {4, 32, 1, 1}, {8, 128, 1, 0, 4},
    {8, 32, 1, 0, 4}, {8, 32, 1, 0}, {4, 32, 1, 0}, {4, 32, 1, 1}, {4, 32, 1, 0},
};

// What activations become before they meet weights. A row is converted alone, so it never depends on the batch.
enum class Operand { kFloats, kBfloats, kBytes, kShorts };

struct ByteBlock {
  std::int8_t values[kBlockDepth];
  float scale;
  float sum;                             // of the values, scaled
  std::int32_t minus_first, minus_both;  // the sum of the first half of the values, and of all, negated
};

struct ShortBlock {
  std::int16_t values[kBlockDepth];  // of 15 bits, so that a block's products add up within 32
  float scale;
  float sum;  // before rounding
};

// For kBlockDepth inputs.
constexpr Index kOperandBytes[] = {4 * kBlockDepth, 2 * kBlockDepth, sizeof(ByteBlock), sizeof(ShortBlock)};
constexpr Index kMostTileRows = 8;

struct Arithmetic {
  Operand operand;
  Index tile_rows;
};

// Converts the rows of one tile, and interleaves them block by block.
struct PrepareTask {
  const float* rows[kMostTileRows];
  Index count, width;
  Operand operand;
  std::byte* output;
};

// Prepared rows. Tile `t` begins at row `rows * t / tiles`: they are cut evenly, since a very short tile is slow.
struct Tiles {
  std::byte* data;
  Index rows, tiles, row_bytes;
};

// Panels that follow each other in memory, and the columns that they make.
struct Strip {
  const std::byte* panels;
  Index column, end_column;
};

// A tile meets one panel of each strip at a time: a gate and its up, or else the two halves of some weights.
struct MatmulTask {
  Tiles input;
  Index first_tile, end_tile;
  Format format;
  Index panel_bytes;
  Strip strips[2];  // the second may be a panel shorter
  Index first_panel, end_panel;
  Activation activation;        // any but kNone writes the first strip's columns only
  const float* bias;            // or null
  const float* const* addends;  // null, or for each row null or what to add before the activation
  Rows residual;                // or null data; may be the output
  Rows output;
};

// One row. With offsets, a weight is scale * code + offset; without, scale * (code - 2^(bits - 1)).
struct QuantizeTask {
  const float* weights;
  Index count;
  Format format;
  std::uint8_t* codes;
  Half *scales, *offsets;
};

}  // namespace headrace
