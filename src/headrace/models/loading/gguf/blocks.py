"""GGUF's tensor types. A quantised row is a run of blocks, each of which packs its scales and its codes."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, HostArray
from headrace.backends.quantized import INT4, INT4_OFFSET, INT5, INT5_OFFSET, INT6, INT8, Quantized, Scheme

Bytes = NDArray[np.uint8]
Unpacked = tuple[Bytes, HostArray, HostArray | None]  # codes, scales and offsets, each with a row for a block

_BLOCKS_AT_ONCE: Final = 1 << 13  # so that the passing copies stay small, and in the cache


class Packing(Struct, frozen=True):
    scheme: Scheme
    unpack: Callable[[HostArray], Unpacked]


class TensorType(Struct, frozen=True):
    name: str
    block: np.dtype[Any]
    values: int = 1  # in a block
    packing: Packing | None = None


def unpack(blocks: HostArray, values: int, packing: Packing) -> Quantized:
    """From [rows, blocks] of `values` each. A scale that overflows float16 comes out infinite."""
    scheme, flat = packing.scheme, blocks.reshape(-1)
    codes = np.empty((len(flat), values), np.uint8)
    scales = np.empty((len(flat), values // scheme.block), np.float16)
    offsets = np.empty_like(scales) if scheme.offsets else None
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), _BLOCKS_AT_ONCE):
            span = slice(start, start + _BLOCKS_AT_ONCE)
            for whole, part in zip((codes, scales, offsets), packing.unpack(flat[span]), strict=True):
                if whole is not None and part is not None:
                    whole[span] = part.reshape(len(part), -1)
    by_row = (len(blocks), -1)
    return Quantized(
        scheme, codes.reshape(by_row), scales.reshape(by_row), None if offsets is None else offsets.reshape(by_row)
    )


def _planes(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes holds `run` values in its lowest `bits`, the next `run` values above those, and so on."""
    # A run is shifted as a few wide words, which spares NumPy many short loops.
    words = np.ascontiguousarray(packed).view(np.uint64).reshape(-1, run // 8)
    mask = np.uint64(((1 << bits) - 1) * 0x0101010101010101)
    planes = [(words >> np.uint64(shift) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.concatenate(planes, axis=1).view(np.uint8).reshape(len(packed), -1)


def _five_bits(blocks: HostArray) -> Bytes:
    fifth = np.unpackbits(np.ascontiguousarray(blocks["high"]), bitorder="little").reshape(len(blocks), -1)
    return _planes(blocks["low"], 4, 16) | fifth * np.uint8(16)


def _q8_0(blocks: HostArray) -> Unpacked:
    return blocks["codes"] ^ np.uint8(0x80), blocks["scale"], None


def _q4_0(blocks: HostArray) -> Unpacked:
    return _planes(blocks["low"], 4, 16), blocks["scale"], None


def _q4_1(blocks: HostArray) -> Unpacked:
    return _planes(blocks["low"], 4, 16), blocks["scale"], blocks["offset"]


def _q5_0(blocks: HostArray) -> Unpacked:
    return _five_bits(blocks), blocks["scale"], None


def _q5_1(blocks: HostArray) -> Unpacked:
    return _five_bits(blocks), blocks["scale"], blocks["offset"]


def _q4_k(blocks: HostArray) -> Unpacked:
    """Eight scales and eight minimums of six bits. The first four of each lend their top bits to the last four."""
    scales, minimums, shared = np.split(blocks["factors"], 3, axis=1)
    scales = np.hstack([scales & 63, shared & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, shared >> 4 | minimums >> 6 << 4])
    return _planes(blocks["low"], 4, 32), _times(blocks["scale"], scales), -_times(blocks["minimum"], minimums)


def _q5_k(blocks: HostArray) -> Unpacked:
    low, scales, offsets = _q4_k(blocks)
    return low | _planes(blocks["high"], 1, 32) * np.uint8(16), scales, offsets


def _q6_k(blocks: HostArray) -> Unpacked:
    codes = _planes(blocks["low"], 4, 64) | _planes(blocks["high"], 2, 32) * np.uint8(16)
    return codes, _times(blocks["scale"], blocks["factors"]), None


def _times(unit: HostArray, factors: HostArray) -> HostArray:
    product: HostArray = unit.astype(np.float32)[:, None] * factors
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
    8: TensorType("Q8_0", _block(scale="f2", codes="32u1"), 32, Packing(INT8, _q8_0)),
    2: TensorType("Q4_0", _block(scale="f2", low="16u1"), 32, Packing(INT4, _q4_0)),
    3: TensorType("Q4_1", _block(scale="f2", offset="f2", low="16u1"), 32, Packing(INT4_OFFSET, _q4_1)),
    6: TensorType("Q5_0", _block(scale="f2", high="4u1", low="16u1"), 32, Packing(INT5, _q5_0)),
    7: TensorType("Q5_1", _block(scale="f2", offset="f2", high="4u1", low="16u1"), 32, Packing(INT5_OFFSET, _q5_1)),
    12: TensorType("Q4_K", _Q4_K, 256, Packing(INT4_OFFSET, _q4_k)),
    13: TensorType("Q5_K", _Q5_K, 256, Packing(INT5_OFFSET, _q5_k)),
    14: TensorType("Q6_K", _Q6_K, 256, Packing(INT6, _q6_k)),
}

# Known only so that they can be refused by name.
OTHER_TYPES: Final = {
    **dict(enumerate(("Q8_1", "Q2_K", "Q3_K"), 9)),
    **dict(enumerate(("Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"), 15)),
    **dict(enumerate(("I8", "I16", "I32", "I64", "F64", "IQ1_M"), 24)),
    **dict(enumerate(("TQ1_0", "TQ2_0"), 34)),
    **dict(enumerate(("MXFP4", "NVFP4", "Q1_0"), 39)),
}
