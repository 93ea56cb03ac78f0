// The packed layouts of the superblock formats, in the terms of matmul.h (code, panel, block and line).
//
// These formats have two levels of scales. A block has only small factors, which multiply the float32 scale of its
// superblock: a power-of-two number of blocks, or the whole row. backends/quantized.py defines the weights' values.
//
// A panel is a series of superblocks. Each has a line of scales, a line of offsets if the format has them, and then its
// blocks. A block holds its lines and then its planes, which have one byte for each output:
//
//   Codes of 4 bits   Four lines. In line i, each byte has a low nibble for one of the inputs 8i to 8i + 3, and a high
//                     nibble for one of the next four. With int16 activations, each four are in the order 0, 2, 1, 3.
//   Codes of 3 bits   The first three such lines. The top bit of their nibbles holds a bit of the fourth line's codes.
//   Codes of 2 bits   Two lines, each of whose nibbles holds the codes of two such lines.
//   A codebook        One line of signs, where bit i of a nibble belongs to the input that line i would have there.
//                     Then a plane with the low byte of each index, and if there are more bits, one with all the rest.
//
// The planes of factors come last. Factors of four bits share one plane, and a float16 takes the space of two.
#pragma once

#include "kernels/matmul.h"

namespace headrace {

// How a factor is stored. `FACTOR_VALUES` in backends/quantized.py gives the values.
enum class Factor { kInt8, kOdd, kNibbles, kE4m3, kE8m0, kFloat16 };

struct SuperblockLayout {
  int lines;
  int indexes;    // the number of codebook indexes in a block, or 0 without a codebook
  int high_bits;  // the bits that an index has beyond eight
  Factor factor;
  int factors;  // the number of factors in a block
  int factor_planes;
  int header_lines = 1;  // 2 with offsets
};

// The layout of each superblock format, in the order of `Format`.
constexpr SuperblockLayout kSuperblockLayouts[] = {
    {2, 0, 0, Factor::kNibbles, 2, 2, 2},  // kQ2K
    {3, 0, 0, Factor::kInt8, 2, 2},        // kQ3K
    {4, 0, 0, Factor::kInt8, 1, 1},        // kIq4Xs
    {4, 0, 0, Factor::kFloat16, 1, 2},     // kIq4Nl
    {4, 0, 0, Factor::kE8m0, 1, 1},        // kGgufMxfp4
    {4, 0, 0, Factor::kE4m3, 2, 2},        // kNvfp4
    {1, 4, 0, Factor::kOdd, 1, 1},         // kIq2Xxs
    {1, 4, 2, Factor::kOdd, 2, 1},         // kIq2
    {1, 8, 0, Factor::kOdd, 1, 1},         // kIq3Xxs
    {1, 8, 1, Factor::kOdd, 1, 1},         // kIq3S
};

}  // namespace headrace
