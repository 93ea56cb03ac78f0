"""GGUF's tensor types, and how to unpack them.

A quantized row is a sequence of blocks. Each block packs its codes, which are the quantized integer weights, with their
scales. The field `low` holds the low four bits of each code, and `high` holds the rest. In the K-quants, a block of 256
weights has sub-blocks, whose scales are small integers (`factors`) times the block's `scale`.
"""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, HostArray
from headrace.backends.quantized import INT4, INT4_OFFSET, INT5, INT5_OFFSET, INT6, INT8, Quantized, Scheme

Bytes = NDArray[np.uint8]
Unpacked = tuple[Bytes, HostArray, HostArray | None]  # codes, scales and offsets, each [blocks, ...]

_BLOCKS_PER_SLICE: Final = 1 << 13  # keeps the temporary arrays small enough for the CPU's cache


class BlockFormat(Struct, frozen=True):
    scheme: Scheme
    unpack: Callable[[HostArray], Unpacked]


class TensorType(Struct, frozen=True):
    name: str
    block: np.dtype[Any]  # the layout of one block's bytes
    block_size: int = 1  # the number of weights in a block
    block_format: BlockFormat | None = None  # how to unpack a block, or None for a float type


def unpack(blocks: HostArray, block_size: int, block_format: BlockFormat) -> Quantized:
    """Unpacks `blocks`, [rows, blocks per row]. A scale that overflows float16 comes out infinite."""
    scheme, flat = block_format.scheme, blocks.reshape(-1)
    codes = np.empty((len(flat), block_size), np.uint8)
    scales = np.empty((len(flat), block_size // scheme.block), np.float16)
    offsets = np.empty_like(scales) if scheme.offsets else None
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), _BLOCKS_PER_SLICE):
            span = slice(start, start + _BLOCKS_PER_SLICE)
            for output, part in zip((codes, scales, offsets), block_format.unpack(flat[span]), strict=True):
                if output is not None and part is not None:
                    output[span] = part.reshape(len(part), -1)
    by_row = (len(blocks), -1)
    return Quantized(
        scheme, codes.reshape(by_row), scales.reshape(by_row), None if offsets is None else offsets.reshape(by_row)
    )


def _unpack_planes(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks values of `bits` bits each, which GGUF spreads over runs of `run` bytes, into one byte for each value.

    In each run, the lowest `bits` bits of the bytes hold the first `run` values, the next `bits` bits hold the
    following `run` values, and so on. With `bits=4` and `run=16`, byte i holds value i in its low half and value 16 + i
    in its high half.
    """
    # Shifting 64-bit words avoids many short NumPy loops.
    words = np.ascontiguousarray(packed).view(np.uint64).reshape(-1, run // 8)
    mask = np.uint64(((1 << bits) - 1) * 0x0101010101010101)
    planes = [(words >> np.uint64(shift) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.concatenate(planes, axis=1).view(np.uint8).reshape(len(packed), -1)


def _unpack_five_bits(blocks: HostArray) -> Bytes:
    fifth = np.unpackbits(np.ascontiguousarray(blocks["high"]), bitorder="little").reshape(len(blocks), -1)
    return _unpack_planes(blocks["low"], 4, 16) | fifth * np.uint8(16)


def _q8_0(blocks: HostArray) -> Unpacked:
    # XOR with 0x80 adds 128, which turns the signed bytes into unsigned codes.
    return blocks["codes"] ^ np.uint8(0x80), blocks["scale"], None


def _q4_0(blocks: HostArray) -> Unpacked:
    return _unpack_planes(blocks["low"], 4, 16), blocks["scale"], None


def _q4_1(blocks: HostArray) -> Unpacked:
    return _unpack_planes(blocks["low"], 4, 16), blocks["scale"], blocks["offset"]


def _q5_0(blocks: HostArray) -> Unpacked:
    return _unpack_five_bits(blocks), blocks["scale"], None


def _q5_1(blocks: HostArray) -> Unpacked:
    return _unpack_five_bits(blocks), blocks["scale"], blocks["offset"]


def _q4_k(blocks: HostArray) -> Unpacked:
    """Unpacks Q4_K, whose 12 bytes of `factors` hold eight 6-bit scales and eight 6-bit minimums.

    Bytes 0-3 hold the first four scales in their low six bits, and bytes 4-7 hold the first four minimums. The last
    four scales and minimums keep their low four bits in bytes 8-11, and their top two bits in the spare bits of bytes
    0-7.
    """
    scales, minimums, shared = np.split(blocks["factors"], 3, axis=1)
    scales = np.hstack([scales & 63, (shared & 15) | (scales >> 6 << 4)])
    minimums = np.hstack([minimums & 63, (shared >> 4) | (minimums >> 6 << 4)])
    return (
        _unpack_planes(blocks["low"], 4, 32),
        _scale_by(blocks["scale"], scales),
        -_scale_by(blocks["minimum"], minimums),
    )


def _q5_k(blocks: HostArray) -> Unpacked:
    low, scales, offsets = _q4_k(blocks)
    return low | _unpack_planes(blocks["high"], 1, 32) * np.uint8(16), scales, offsets


def _q6_k(blocks: HostArray) -> Unpacked:
    codes = _unpack_planes(blocks["low"], 4, 64) | _unpack_planes(blocks["high"], 2, 32) * np.uint8(16)
    return codes, _scale_by(blocks["scale"], blocks["factors"]), None


def _scale_by(block_scale: HostArray, factors: HostArray) -> HostArray:
    product: HostArray = block_scale.astype(np.float32)[:, None] * factors
    return product


def _block(**fields: str) -> np.dtype[Any]:
    return np.dtype(list(fields.items()))


_Q4_K: Final = _block(scale="f2", minimum="f2", factors="12u1", low="128u1")
_Q5_K: Final = _block(scale="f2", minimum="f2", factors="12u1", high="32u1", low="128u1")
_Q6_K: Final = _block(low="128u1", high="64u1", factors="16i1", scale="f2")

TYPES: Final = {
    0: TensorType("F32", FLOAT32),
    1: TensorType("F16", FLOAT16),
    30: TensorType("BF16", BFLOAT16),
    8: TensorType("Q8_0", _block(scale="f2", codes="32u1"), 32, BlockFormat(INT8, _q8_0)),
    2: TensorType("Q4_0", _block(scale="f2", low="16u1"), 32, BlockFormat(INT4, _q4_0)),
    3: TensorType("Q4_1", _block(scale="f2", offset="f2", low="16u1"), 32, BlockFormat(INT4_OFFSET, _q4_1)),
    6: TensorType("Q5_0", _block(scale="f2", high="4u1", low="16u1"), 32, BlockFormat(INT5, _q5_0)),
    7: TensorType("Q5_1", _block(scale="f2", offset="f2", high="4u1", low="16u1"), 32, BlockFormat(INT5_OFFSET, _q5_1)),
    12: TensorType("Q4_K", _Q4_K, 256, BlockFormat(INT4_OFFSET, _q4_k)),
    13: TensorType("Q5_K", _Q5_K, 256, BlockFormat(INT5_OFFSET, _q5_k)),
    14: TensorType("Q6_K", _Q6_K, 256, BlockFormat(INT6, _q6_k)),
}

# Unsupported types, listed so that the error can name them.
UNSUPPORTED_TYPES: Final = {
    **dict(enumerate(("Q8_1", "Q2_K", "Q3_K"), 9)),
    **dict(enumerate(("Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"), 15)),
    **dict(enumerate(("I8", "I16", "I32", "I64", "F64", "IQ1_M"), 24)),
    **dict(enumerate(("TQ1_0", "TQ2_0"), 34)),
    **dict(enumerate(("MXFP4", "NVFP4", "Q1_0"), 39)),
}
