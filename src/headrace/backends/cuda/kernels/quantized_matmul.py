"""A matmul over quantized or unquantized weights, which dequantizes a tile at a time in registers.

The weights are the left operand, which tensor cores take from registers, so a tile may have as few as 16 tokens. As in
`matmul`, every tile walks the inner dimension in the same steps, so results are batch-invariant.
"""

from functools import cache
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.codebooks import CODEBOOKS, codebook_entries
from headrace.backends.cuda.device import GpuSpec
from headrace.backends.quantized import CODE_VALUES, Scheme
from headrace.utils.integers import ceil_div


class WeightSlab(NamedTuple):
    """Consecutive rows of a matrix that share a quantization scheme.

    A *code* is a quantized weight as it is stored, before its scale is applied. Codes are packed into bytes, lowest
    bits first.
    """

    values: torch.Tensor  # unquantized weights, or the low 8, 4 or 2 bits of codes
    highs: torch.Tensor | None = None  # the remaining bits of codes whose width is not a power of two
    scales: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    factors: torch.Tensor | None = None  # see `Quantized` for these two
    signs: torch.Tensor | None = None


class QuantizedTile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    block_k: int


# The tokens, outputs and warps of each tile, smallest first.
_TILES: Final = (16, 64, 4), (64, 64, 4), (128, 128, 8)
# The 16 values of IQ4's codes, as the bytes of two words.
IQ4_LOW, IQ4_HIGH = map(tl.constexpr, CODE_VALUES["iq4"].astype("i1").view("i8").tolist())


def scheme_arguments(scheme: Scheme | None, torch_device: torch.device) -> tuple[torch.Tensor | int | str | None, ...]:
    """Returns the kernel arguments `codebook`, `BITS`, `QUANT_BLOCK`, `CODE`, `FACTOR` and `SUPERBLOCK`."""
    if scheme is None:
        return None, 0, 0, "", "none", 0
    codebook = _codebook(scheme.code, torch_device) if scheme.code in CODEBOOKS else None
    # The kernels treat all codebooks with entries of one length alike.
    code = scheme.code if codebook is None else f"codebook{scheme.weights_per_code}"
    return codebook, scheme.bits, scheme.block, code, scheme.factor, scheme.superblock


@cache
def _codebook(name: str, torch_device: torch.device) -> torch.Tensor:
    """Returns a codebook's magnitudes, four to a word. It is never freed, since CUDA graphs capture its address."""
    return torch.tensor(codebook_entries(name).view("i4"), device=torch_device)


@triton.jit
def _unpack_bits(packed, rows, step, IN_FEATURES: tl.constexpr, BLOCK_K: tl.constexpr, BITS: tl.constexpr):
    """Loads `BLOCK_K` fields of `BITS` bits for each row, by splitting bytes in half until the fields remain."""
    WIDTH: tl.constexpr = IN_FEATURES * BITS // 8
    at = step * (BLOCK_K * BITS // 8) + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
    fields = tl.load(packed + rows * WIDTH + at, at < WIDTH, 0)
    for level in tl.static_range(3):
        if 4 >> level >= BITS:
            fields = tl.interleave(fields & (1 << (4 >> level)) - 1, fields >> (4 >> level))
    return fields


@triton.jit
def _decode(codes, BITS: tl.constexpr, CODE: tl.constexpr, ZERO: tl.constexpr):
    """Decodes by moving each code's bits into a float, which is faster than converting and needs no FP8 hardware."""
    if CODE == "integer":
        # 0x4B000000 is the float32 2**23, whose lowest mantissa bit is worth 1. The OR therefore gives 2**23 + code.
        numbers = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    elif CODE == "iq4":
        words = tl.where(codes < 8, IQ4_LOW, IQ4_HIGH)
        numbers = (words >> (8 * (codes & 7)).to(tl.int64)).to(tl.int8).to(tl.float32)
    else:
        SHIFT: tl.constexpr = 7 if CODE == "e4m3" else 9
        UNIT: tl.constexpr = 256.0 if CODE == "e4m3" else 16384.0  # corrects for float16's larger exponent bias
        wide = codes.to(tl.uint16)
        # The code's sign goes to bit 15, and its exponent and mantissa go where a float16 has them.
        halves = wide >> BITS - 1 << 15 | (wide & (1 << BITS - 1) - 1) << SHIFT
        numbers = halves.to(tl.float16, bitcast=True).to(tl.float32) * UNIT
    return numbers


@triton.jit
def _look_up(
    values, highs, signs, codebook, rows, step,
    IN_FEATURES: tl.constexpr, BLOCK_K: tl.constexpr, BITS: tl.constexpr, WEIGHTS_PER_CODE: tl.constexpr,
):  # fmt: skip
    """Returns the signed codebook entries of `BLOCK_K` columns of `rows`."""
    ROW_CODES: tl.constexpr = IN_FEATURES // WEIGHTS_PER_CODE
    CODES: tl.constexpr = BLOCK_K // WEIGHTS_PER_CODE
    indexes = _unpack_bits(values, rows, step, ROW_CODES, CODES, 8).to(tl.int32)
    if highs is not None:
        indexes |= _unpack_bits(highs, rows, step, ROW_CODES, CODES, BITS - 8).to(tl.int32) << 8
    if WEIGHTS_PER_CODE == 8:
        indexes = tl.interleave(2 * indexes, 2 * indexes + 1)
    words = tl.load(codebook + indexes)
    halves = tl.interleave(words & 0xFFFF, words >> 16)
    magnitudes = _decode(tl.interleave(halves & 0xFF, halves >> 8), 8, "integer", 0)
    return tl.where(_unpack_bits(signs, rows, step, IN_FEATURES, BLOCK_K, 1) != 0, -magnitudes, magnitudes)


@triton.jit
def _block_scales(
    scales, offsets, factors, rows, step,
    IN_FEATURES: tl.constexpr, BLOCK_K: tl.constexpr, QUANT_BLOCK: tl.constexpr, FACTOR: tl.constexpr,
    SUPERBLOCK: tl.constexpr,
):  # fmt: skip
    """Returns the scale and the offset of each block in `BLOCK_K` columns of `rows`. Both are zero past the end."""
    ROW_BLOCKS: tl.constexpr = IN_FEATURES // QUANT_BLOCK
    SPAN: tl.constexpr = QUANT_BLOCK if factors is None else (SUPERBLOCK if SUPERBLOCK > 0 else IN_FEATURES)
    blocks = step * (BLOCK_K // QUANT_BLOCK) + tl.arange(0, BLOCK_K // QUANT_BLOCK)[None, :]
    at, inside = rows * (IN_FEATURES // SPAN) + blocks // (SPAN // QUANT_BLOCK), blocks < ROW_BLOCKS
    scale = tl.load(scales + at, inside, 0.0).to(tl.float32)
    offset = tl.zeros_like(scale)
    if offsets is not None:
        offset = tl.load(offsets + at, inside, 0.0).to(tl.float32)
    if factors is not None:
        if FACTOR == "odd" and QUANT_BLOCK == 16:
            stored = _unpack_bits(factors, rows, step, ROW_BLOCKS, BLOCK_K // QUANT_BLOCK, 4)
        else:
            stored = tl.load(factors + rows * ROW_BLOCKS + blocks, inside, 0)
        if FACTOR == "int8":
            scale *= stored.to(tl.int8, bitcast=True).to(tl.float32)
        elif FACTOR == "odd":
            scale *= 2 * stored.to(tl.float32) + 1
        elif FACTOR == "nibbles":
            scale *= (stored & 15).to(tl.float32)
            offset *= (stored >> 4).to(tl.float32)
        elif FACTOR == "e4m3":
            scale *= _decode(stored, 8, "e4m3", 0)
        elif FACTOR == "e8m0":
            scale *= (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            scale *= stored.to(tl.float32)
    return scale, offset


@triton.jit
def load_weights(
    values, highs, scales, offsets, factors, signs, codebook, rows, step,
    IN_FEATURES: tl.constexpr, BLOCK_K: tl.constexpr, BITS: tl.constexpr, QUANT_BLOCK: tl.constexpr, CODE: tl.constexpr,
    FACTOR: tl.constexpr, SUPERBLOCK: tl.constexpr,
):  # fmt: skip
    """Loads and dequantizes `BLOCK_K` columns of `rows`, from column `step * BLOCK_K`.

    `rows` is an int64 column vector. Columns past `IN_FEATURES` are zero.
    """
    if BITS == 0:
        at = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(values + rows * IN_FEATURES + at, at < IN_FEATURES, 0.0)
    else:
        if codebook is not None:
            WEIGHTS_PER_CODE: tl.constexpr = 8 if CODE == "codebook8" else 4
            numbers = _look_up(values, highs, signs, codebook, rows, step, IN_FEATURES, BLOCK_K, BITS, WEIGHTS_PER_CODE)
        else:
            LOW_BITS: tl.constexpr = 8 if BITS == 8 else (4 if BITS >= 4 else 2)
            codes = _unpack_bits(values, rows, step, IN_FEATURES, BLOCK_K, LOW_BITS)
            if highs is not None:
                codes |= _unpack_bits(highs, rows, step, IN_FEATURES, BLOCK_K, BITS - LOW_BITS) << LOW_BITS
            numbers = _decode(codes, BITS, CODE, 1 << BITS - 1 if offsets is None else 0)
        scale, offset = _block_scales(
            scales, offsets, factors, rows, step, IN_FEATURES, BLOCK_K, QUANT_BLOCK, FACTOR, SUPERBLOCK
        )
        # [rows, blocks, weights of a block]
        scaled = tl.reshape(numbers, (rows.shape[0], BLOCK_K // QUANT_BLOCK, QUANT_BLOCK)) * scale[:, :, None]
        if offsets is not None:
            scaled += offset[:, :, None]
        weights = tl.reshape(scaled, (rows.shape[0], BLOCK_K))
    return weights


@triton.jit
def multiply_tile(
    out, x, valid, values, highs, scales, offsets, factors, signs, codebook, bias, first_output,
    OUT_FEATURES: tl.constexpr, IN_FEATURES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BITS: tl.constexpr, QUANT_BLOCK: tl.constexpr, CODE: tl.constexpr, FACTOR: tl.constexpr, SUPERBLOCK: tl.constexpr,
):  # fmt: skip
    """Computes one output tile. `out` and `x` are `[1, tokens]` pointers to the start of each token's row."""
    outputs = first_output + tl.arange(0, BLOCK_N)[:, None]
    rows = (outputs % OUT_FEATURES).to(tl.int64)
    acc = tl.full((BLOCK_N, valid.shape[1]), 0.0, tl.float32)
    for step in range((IN_FEATURES + BLOCK_K - 1) // BLOCK_K):
        at = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        activations = tl.load(x + at, valid & (at < IN_FEATURES), 0.0)
        weights = load_weights(
            values, highs, scales, offsets, factors, signs, codebook, rows, step,
            IN_FEATURES, BLOCK_K, BITS, QUANT_BLOCK, CODE, FACTOR, SUPERBLOCK,
        )  # fmt: skip
        acc = tl.dot(weights.to(activations.dtype), activations, acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + rows)
    tl.store(out + outputs, acc, valid & (outputs < OUT_FEATURES))


@triton.jit(do_not_specialize=["count"])
def _quantized_matmul(
    out, x, values, highs, scales, offsets, factors, signs, bias, count,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, OUT_FEATURES: tl.constexpr, IN_FEATURES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    codebook, BITS: tl.constexpr, QUANT_BLOCK: tl.constexpr, CODE: tl.constexpr, FACTOR: tl.constexpr,
    SUPERBLOCK: tl.constexpr,
):  # fmt: skip
    """Computes one tile of a slab's outputs. The slab starts at column `FIRST` of `out`, which has `WIDTH` columns."""
    rows = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]).to(tl.int64)
    if bias is not None:
        bias += FIRST
    multiply_tile(
        out + rows * WIDTH + FIRST, x + rows * IN_FEATURES, rows < count,
        values, highs, scales, offsets, factors, signs, codebook, bias, tl.program_id(0) * BLOCK_N,
        OUT_FEATURES, IN_FEATURES, BLOCK_N, BLOCK_K, BITS, QUANT_BLOCK, CODE, FACTOR, SUPERBLOCK,
    )  # fmt: skip


def tile_for(spec: GpuSpec, rows: int, x: torch.Tensor, scheme: Scheme | None) -> QuantizedTile:
    """Returns the tile for about `rows` tokens. float32 has no tensor cores, and always gets the smallest."""
    # Before Hopper, the largest tile is used only for unquantized weights.
    largest = 0 if x.itemsize > 2 else 1 if scheme and not spec.is_hopper else 2
    rows, outputs, warps = _TILES[min((rows > 32) + (rows > 128), largest)]
    block_k, weight_bytes = (128, 1) if scheme else (64, x.itemsize)
    # As many pipeline stages are used as fit in shared memory, beside one tile of dequantized weights.
    widened = outputs * block_k * x.itemsize if scheme else 0
    stages = (spec.shared_bytes - widened) // (block_k * (rows * x.itemsize + outputs * weight_bytes))
    return QuantizedTile(rows, outputs, warps, min(stages, 4), block_k)


def quantized_matmul(
    spec: GpuSpec,
    out: torch.Tensor,
    x: torch.Tensor,
    slab: WeightSlab,
    scheme: Scheme | None,
    bias: torch.Tensor | None,
    first: int,
) -> None:
    """Multiplies `x` by the slab, and writes the result to the columns of `out` from `first` on.

    The tile size changes only where the row count passes a power of two, so the warm-up compiles every tile size.
    """
    (count, inputs), outputs = x.shape, len(slab.values)
    tile = tile_for(spec, count, x, scheme)
    _quantized_matmul[ceil_div(outputs, tile.outputs), ceil_div(count, tile.rows)](
        out, x, *slab, bias, count, out.shape[1], first, outputs, inputs, tile.rows, tile.outputs, tile.block_k,
        *scheme_arguments(scheme, x.device), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
