// Matmul with weights in the superblock formats, in the terms of matmul.h (block, tile, panel and strip).
//
// Decoding these formats costs as much as multiplying by several rows. One or two rows decode the weights in registers.
// For more rows, a few blocks at a time are decoded into a buffer, which every tile then multiplies. Both ways sum the
// same integers exactly, and scale and add them in the order of the inputs, so they give the same bits.
#include "kernels/formats_superblock.h"
#include "kernels/matmul_tiles.h"

namespace headrace::HEADRACE_ISA {
namespace {

// A tile multiplies one panel of each of the two strips.
constexpr int kWidth = 2;
// The number of blocks that are decoded at a time. They take 20 KB at most, and so stay in the level 1 cache.
constexpr Index kChunkBlocks = 128 / kLanes;
// The number of tiles that share one decoding.
constexpr Index kMaxTiles = 16;

template <Arithmetic kArithmetic>
constexpr Index kActivationBytes = kArithmetic.dot_bits == 16 ? sizeof(Int16Block) : sizeof(Int8Block);

// Adds the products of one part of a block and int16 activations to `sums`.
template <Arithmetic kArithmetic, int TileRows, class Block>
HEADRACE_INLINE void add_part(const Block (&blocks)[kWidth], int part, const Int16Block* operands,
                              Floats (*sums)[kWidth]) {
  constexpr int kLines = kBlockLines / kArithmetic.parts;
  int16::PairTile<TileRows, kWidth> dots;
  HEADRACE_UNROLL
  for (int i = 0; i < kLines; ++i) {
    const int line = part * kLines + i;
    const decltype(blocks[0].line(0)) lines[kWidth] = {blocks[0].line(line), blocks[1].line(line)};
    HEADRACE_UNROLL
    for (int step = 0; step < 4; ++step) {
      dots.add([&](int row) { return operands[row].values + 8 * line + 2 * step; },
               [&](int v) { return int16::Pairs(Block::step(lines[v], step)); });
    }
  }
  HEADRACE_UNROLL
  for (int v = 0; v < kWidth; ++v) {
    const Floats scale = blocks[v].scale(part);
    HEADRACE_UNROLL
    for (int row = 0; row < TileRows; ++row)
      sums[row][v] = multiply_add(to_floats(dots.sums[row][v]), scale * operands[row].scale, sums[row][v]);
  }
}

// The same, for int8 activations.
template <Arithmetic kArithmetic, int TileRows, class Block>
HEADRACE_INLINE void add_part(const Block (&blocks)[kWidth], int part, const Int8Block* operands,
                              Floats (*sums)[kWidth]) {
  using Dot = ByteDot<kArithmetic.dot_bits>;
  constexpr int kLines = kBlockLines / kArithmetic.parts;
  const auto negated_sum = [&](int row) __attribute__((always_inline)) {
    // The assembly statement keeps the compiler from computing with scalars, which it must then move to a vector.
    Ints half = splat_int32(&operands[row].neg_half_sum), whole = splat_int32(&operands[row].neg_sum);
    prevent_reassociation(half), prevent_reassociation(whole);
    return kArithmetic.parts == 1 ? whole : part == 0 ? half : whole - half;
  };
  // The weights are unsigned, so each dot product is too large by the zero point times the sum of the activations.
  constexpr int kExcess = kArithmetic.zero_point - Dot::kZeroPoint;

  Ints dots[TileRows][kWidth];
  HEADRACE_UNROLL
  for (int row = 0; row < TileRows; ++row) dots[row][0] = dots[row][1] = Dot::init_sums(negated_sum(row) * kExcess);
  HEADRACE_UNROLL
  for (int i = 0; i < kLines; ++i) {
    const int line = part * kLines + i;
    const decltype(blocks[0].line(0)) lines[kWidth] = {blocks[0].line(line), blocks[1].line(line)};
    HEADRACE_UNROLL
    for (int step = 0; step < 2; ++step) {
      const Ints weights[kWidth] = {Block::step(lines[0], step), Block::step(lines[1], step)};
      HEADRACE_UNROLL
      for (int row = 0; row < TileRows; ++row) {
        const Ints values = splat_int32(operands[row].values + 8 * line + 4 * step);
        HEADRACE_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          dots[row][v] = Dot::add(dots[row][v], weights[v], values);
          prevent_reassociation(dots[row][v]);
        }
      }
    }
  }

  const Floats scales[kWidth] = {blocks[0].scale(part), blocks[1].scale(part)};
  Floats offsets[kWidth] = {};
  if constexpr (kArithmetic.offsets) offsets[0] = blocks[0].offset(part), offsets[1] = blocks[1].offset(part);
  HEADRACE_UNROLL
  for (int row = 0; row < TileRows; ++row) {
    const Ints negated = negated_sum(row);
    const Floats row_scale = splat(operands[row].scale);
    HEADRACE_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      Floats products = to_floats(Dot::finish_sums(dots[row][v], negated * kExcess)) * scales[v];
      if constexpr (kArithmetic.offsets) products = multiply_add(-offsets[v], to_floats(negated), products);
      sums[row][v] = multiply_add(products, row_scale, sums[row][v]);
    }
  }
}

// Multiplies one block of each panel by a tile's block of activations, and adds the products to `sums`.
template <Arithmetic kArithmetic, int TileRows, class Block>
HEADRACE_INLINE void add_block(const Block (&blocks)[kWidth], const std::byte* operands, Floats (*sums)[kWidth]) {
  HEADRACE_UNROLL
  for (int part = 0; part < kArithmetic.parts; ++part) {
    if constexpr (kArithmetic.dot_bits == 16) {
      add_part<kArithmetic, TileRows>(blocks, part, reinterpret_cast<const Int16Block*>(operands), sums);
    } else {
      add_part<kArithmetic, TileRows>(blocks, part, reinterpret_cast<const Int8Block*>(operands), sums);
    }
  }
}

// Multiplies a tile by weights that it decodes in registers.
template <class Packed, int TileRows>
__attribute__((noinline)) void multiply_directly(const MatmulTask& task, const MatmulTile& tile) {
  constexpr Index kOperandSize = kActivationBytes<Packed::kArithmetic>;
  const std::byte* const panels[kWidth] = {panel_of(task, 0, tile.panel), panel_of(task, 1, tile.panel)};
  const Superblocks superblocks = task.superblocks;
  const Index count = task.input.row_bytes / kOperandSize;
  Floats sums[TileRows][kWidth] = {};
  for (Index index = 0; index < count; ++index) {
    const Index ahead = Packed::offset_of(index, superblocks) + tile.prefetch_offset;
    HEADRACE_UNROLL
    for (Index at = 0; at < Packed::kHeaderBytes + Packed::kBytes; at += kCacheLine) {
      for (const std::byte* panel : panels) prefetch(reinterpret_cast<std::uintptr_t>(panel) + ahead + at);
    }
    const Packed blocks[kWidth] = {{panels[0], index, superblocks}, {panels[1], index, superblocks}};
    add_block<Packed::kArithmetic, TileRows>(blocks, tile.rows + index * TileRows * kOperandSize, sums);
  }
  epilogue(task, reinterpret_cast<const float*>(sums), kWidth * kLanes, tile.first_row, TileRows, tile.panel);
}

// Decoded blocks of two panels. While the tiles multiply them, they share the prefetching of the next ones.
template <Arithmetic kArithmetic>
struct Chunk {
  DecodedBlock<kArithmetic> blocks[kChunkBlocks][kWidth];
  Index count;
  const std::byte* panels[kWidth];
  Index prefetch_offset, prefetch_bytes;  // the next bytes to prefetch, and how many for each block of each tile
};

template <Arithmetic kArithmetic, int TileRows>
__attribute__((noinline)) void multiply_chunk(Chunk<kArithmetic>& chunk, const std::byte* operands,
                                              Floats (*sums)[kWidth]) {
  Index prefetch_offset = chunk.prefetch_offset;
  for (Index index = 0; index < chunk.count; ++index, operands += TileRows * kActivationBytes<kArithmetic>) {
    // The empty assembly statement makes the compiler keep `sums` in memory, which leaves the registers to the integer
    // dot products.
    asm volatile("" : : "r"(sums) : "memory");
    prefetch_weights<kCacheLine>(chunk.panels, prefetch_offset, chunk.prefetch_bytes);
    add_block<kArithmetic, TileRows>(chunk.blocks[index], operands, sums);
  }
  chunk.prefetch_offset = prefetch_offset;
}

// Multiplies at most `kMaxTiles` tiles by one panel of each strip.
template <class Packed>
__attribute__((noinline)) void multiply_tiles(const MatmulTask& task, Index first_tile, Index end_tile, Index panel) {
  constexpr Arithmetic kArithmetic = Packed::kArithmetic;
  const Tiles input = task.input;
  const Superblocks superblocks = task.superblocks;
  const Index tiles = end_tile - first_tile, count = input.row_bytes / kActivationBytes<kArithmetic>;
  Index bounds[kMaxTiles + 1];  // the first row of each tile, and then the end of the last
  for (Index tile = 0; tile <= tiles; ++tile) bounds[tile] = input.rows * (first_tile + tile) / input.tiles;
  Floats sums[kMaxTiles * kIntegerTileRows][kWidth];
  __builtin_memset(sums, 0, (bounds[tiles] - bounds[0]) * sizeof sums[0]);

  Chunk<kArithmetic> chunk;
  for (int v = 0; v < kWidth; ++v) chunk.panels[v] = panel_of(task, v, panel);
  chunk.prefetch_bytes = ceil_div(task.panel_bytes, count * tiles);
  for (Index first = 0; first < count; first += kChunkBlocks) {
    chunk.count = min(kChunkBlocks, count - first);
    for (int v = 0; v < kWidth; ++v) {
      for (Index i = 0; i < chunk.count; ++i)
        chunk.blocks[i][v].decode(Packed(chunk.panels[v], first + i, superblocks));
    }
    chunk.prefetch_offset = Packed::offset_of(first + chunk.count - 1, superblocks) + Packed::kBytes;
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index row = bounds[tile], rows = bounds[tile + 1] - row;
      const std::byte* operands = input.data + row * input.row_bytes + first * rows * kActivationBytes<kArithmetic>;
      if (first + chunk.count == count) prefetch_outputs(task, row, rows, panel);
      with_constant<kIntegerTileRows>(rows, [&]<int TileRows>(Constant<TileRows>) {
        multiply_chunk<kArithmetic, TileRows>(chunk, operands, sums + (row - bounds[0]));
      });
    }
  }
  epilogue(task, reinterpret_cast<const float*>(sums), kWidth * kLanes, bounds[0], bounds[tiles] - bounds[0], panel);
}

}  // namespace

Operand superblock_operand(Format format) {
  return arithmetic_of(format, 1).dot_bits == 16 ? Operand::kInt16 : Operand::kInt8;
}

void multiply_superblocks(const MatmulTask& task) {
  with_superblock_format(task.format, [&]<class Packed>() {
    // With a codebook, decoding takes most of the time either way, so kernels for more rows would gain little.
    constexpr int kMaxDirectRows = Packed::kLayout.indexes ? 1 : 2;
    if (task.input.rows <= kMaxDirectRows) {
      return for_each_matmul_tile<kMaxDirectRows>(task, [&]<int TileRows>(Constant<TileRows>, const MatmulTile& tile) {
        return multiply_directly<Packed, TileRows>(task, tile), 1;
      });
    }
    for (Index tile = task.first_tile; tile < task.end_tile; tile += kMaxTiles) {
      for (Index panel = task.first_panel; panel < task.end_panel; ++panel)
        multiply_tiles<Packed>(task, tile, min(tile + kMaxTiles, task.end_tile), panel);
    }
  });
}

void unpack_superblock_row(Format format, Superblocks superblocks, const std::byte* panel, Index lane, Index count,
                           float* output) {
  with_superblock_format(format, [&]<class Packed>() {
    constexpr Arithmetic kArithmetic = Packed::kArithmetic;
    for (Index index = 0; index < count / kBlockDepth; ++index) {
      DecodedBlock<kArithmetic> block;
      block.decode(Packed(panel, index, superblocks));
      for (int input = 0; input < kBlockDepth; ++input) {
        const int part = input * kArithmetic.parts / kBlockDepth;
        const Ints* line = block.line(input / 8);
        const int value = kArithmetic.dot_bits == 16
                              ? static_cast<std::int16_t>(line[input % 8 / 2][lane] >> input % 2 * 16)
                              : (line[input % 8 / 4][lane] >> input % 4 * 8 & 0xFF) - kArithmetic.zero_point;
        const float weight = static_cast<float>(value) * block.scale(part)[lane];
        *output++ = kArithmetic.offsets ? weight + block.offset(part)[lane] : weight;
      }
    }
  });
}

}  // namespace headrace::HEADRACE_ISA
