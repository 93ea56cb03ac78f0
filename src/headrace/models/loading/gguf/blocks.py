"""GGUF's tensor types, and how to unpack them.

A quantized row is a sequence of blocks. Each block packs its codes, which are the quantized integer weights, with their
scales. The field `low` holds the low four bits of each code, and `high` holds the rest. In the K-quants, a block of 256
weights has sub-blocks, whose scales are small integers (`factors`) times the block's `scale`. The IQ2 and IQ3 types
store `indexes` into a codebook of magnitudes, and signs.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, HostArray
from headrace.backends.quantized import (
    GGUF_MXFP4,
    INT4,
    INT4_OFFSET,
    INT5,
    INT5_OFFSET,
    INT6,
    INT8,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ3_S,
    IQ3_XXS,
    IQ4_NL,
    IQ4_XS,
    Q2_K,
    Q3_K,
    Quantized,
    Scheme,
)

Bytes = NDArray[np.uint8]

_BLOCKS_PER_SLICE: Final = 1 << 13  # keeps the temporary arrays small enough for the CPU's cache
# Some IQ types store only seven of eight signs. The last one makes the number of negative weights even.
_EIGHT_SIGNS: Final = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)


class Unpacked(NamedTuple):
    """The arrays of a `Quantized`, each with shape [blocks, ...]. `scales` is None if the factors need none."""

    codes: HostArray
    scales: HostArray | None
    offsets: HostArray | None = None
    factors: HostArray | None = None
    signs: HostArray | None = None


class BlockFormat(Struct, frozen=True):
    scheme: Scheme
    unpack: Callable[[HostArray], Unpacked]


class TensorType(Struct, frozen=True):
    name: str
    block: np.dtype[Any]  # the layout of one block's bytes
    block_size: int = 1  # the number of weights in a block
    block_format: BlockFormat | None = None  # how to unpack a block, or None for a float type


def unpack(blocks: HostArray, block_format: BlockFormat) -> Quantized:
    """Unpacks `blocks`, [rows, blocks per row]. A scale that overflows float16 comes out infinite."""
    scheme, flat = block_format.scheme, blocks.reshape(-1)
    scale_dtype = FLOAT16 if scheme.factor == "none" else FLOAT32
    arrays: dict[str, HostArray] = {}
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), _BLOCKS_PER_SLICE):
            span = slice(start, start + _BLOCKS_PER_SLICE)
            for name, part in block_format.unpack(flat[span])._asdict().items():
                if part is None:
                    continue
                if name not in arrays:
                    dtype = scale_dtype if name in ("scales", "offsets") else part.dtype
                    arrays[name] = np.empty((len(flat), part.size // len(part)), dtype)
                arrays[name][span] = part.reshape(len(part), -1)
    by_row = {name: array.reshape(len(blocks), -1) for name, array in arrays.items()}
    scales = by_row.get("scales", np.ones((len(blocks), 1), np.float32))
    return Quantized(
        scheme, by_row["codes"], scales, by_row.get("offsets"), factors=by_row.get("factors"), signs=by_row.get("signs")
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


def _split(words: HostArray, bits: int, count: int) -> HostArray:
    """Splits each word into `count` values of `bits` bits, lowest first, and returns them as [blocks, values]."""
    fields = [words >> bits * index & (1 << bits) - 1 for index in range(count)]
    return np.stack(fields, axis=-1).reshape(len(words), -1)


def _unpack_five_bits(blocks: HostArray) -> Bytes:
    fifth = np.unpackbits(np.ascontiguousarray(blocks["high"]), bitorder="little").reshape(len(blocks), -1)
    return _unpack_planes(blocks["low"], 4, 16) | fifth * np.uint8(16)


def _q8_0(blocks: HostArray) -> Unpacked:
    # XOR with 0x80 adds 128, which turns the signed bytes into unsigned codes.
    return Unpacked(blocks["codes"] ^ np.uint8(0x80), blocks["scale"])


def _q4_0(blocks: HostArray) -> Unpacked:
    return Unpacked(_unpack_planes(blocks["low"], 4, 16), blocks["scale"])


def _q4_1(blocks: HostArray) -> Unpacked:
    return Unpacked(_unpack_planes(blocks["low"], 4, 16), blocks["scale"], blocks["offset"])


def _q5_0(blocks: HostArray) -> Unpacked:
    return Unpacked(_unpack_five_bits(blocks), blocks["scale"])


def _q5_1(blocks: HostArray) -> Unpacked:
    return Unpacked(_unpack_five_bits(blocks), blocks["scale"], blocks["offset"])


def _q4_k(blocks: HostArray) -> Unpacked:
    """Unpacks Q4_K, whose 12 bytes of `factors` hold eight 6-bit scales and eight 6-bit minimums.

    Bytes 0-3 hold the first four scales in their low six bits, and bytes 4-7 hold the first four minimums. The last
    four scales and minimums keep their low four bits in bytes 8-11, and their top two bits in the spare bits of bytes
    0-7.
    """
    scales, minimums, shared = np.split(blocks["factors"], 3, axis=1)
    scales = np.hstack([scales & 63, (shared & 15) | (scales >> 6 << 4)])
    minimums = np.hstack([minimums & 63, (shared >> 4) | (minimums >> 6 << 4)])
    return Unpacked(
        _unpack_planes(blocks["low"], 4, 32),
        _scale_by(blocks["scale"], scales),
        -_scale_by(blocks["minimum"], minimums),
    )


def _q5_k(blocks: HostArray) -> Unpacked:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _unpack_planes(blocks["high"], 1, 32) * np.uint8(16))


def _q6_k(blocks: HostArray) -> Unpacked:
    codes = _unpack_planes(blocks["low"], 4, 64) | _unpack_planes(blocks["high"], 2, 32) * np.uint8(16)
    return Unpacked(codes, _scale_by(blocks["scale"], blocks["factors"]))


def _q2_k(blocks: HostArray) -> Unpacked:
    return Unpacked(_unpack_planes(blocks["low"], 2, 32), blocks["scale"], -blocks["minimum"], blocks["factors"])


def _q3_k(blocks: HostArray) -> Unpacked:
    codes = _unpack_planes(blocks["low"], 2, 32) | _unpack_planes(blocks["high"], 1, 32) * np.uint8(4)
    high_factors = np.hstack([blocks["high_factors"] >> shift & 3 for shift in range(0, 8, 2)])
    return Unpacked(codes, blocks["scale"], factors=_signed(_unpack_planes(blocks["factors"], 4, 8), high_factors))


def _iq4_nl(blocks: HostArray) -> Unpacked:
    return Unpacked(_unpack_planes(blocks["low"], 4, 16), None, factors=blocks["scale"])


def _iq4_xs(blocks: HostArray) -> Unpacked:
    factors = _signed(_split(blocks["factors"], 4, 2), _split(blocks["high_factors"], 2, 4))
    return Unpacked(_unpack_planes(blocks["low"], 4, 16), blocks["scale"], factors=factors)


def _signed(low: HostArray, high: HostArray) -> HostArray:
    """Joins the low four and high two bits of factors that are stored plus 32, and returns the bytes of their int8."""
    factors: HostArray = (low | high << 4) - np.uint8(32)
    return factors


def _mxfp4(blocks: HostArray) -> Unpacked:
    return Unpacked(_unpack_planes(blocks["low"], 4, 16), None, factors=blocks["exponent"])


def _iq2_xxs(blocks: HostArray) -> Unpacked:
    """Each 32 weights have two words: one of four indexes, and one of signs and a factor."""
    words = blocks["words"]
    return _from_codebook(blocks, 8, _split(words[:, 0::2], 8, 4), *_factors_and_signs(words[:, 1::2]))


def _iq2_xs(blocks: HostArray) -> Unpacked:
    """Each word holds an index of nine bits, and then seven signs."""
    words = blocks["words"]
    return _from_codebook(blocks, 8, words & 511, _split(blocks["factors"], 4, 2), _EIGHT_SIGNS[words >> 9])


def _iq2_s(blocks: HostArray) -> Unpacked:
    indexes = blocks["indexes"] | _split(blocks["high"], 2, 4).astype(np.uint16) << 8
    return _from_codebook(blocks, 8, indexes, _split(blocks["factors"], 4, 2), blocks["signs"])


def _iq3_xxs(blocks: HostArray) -> Unpacked:
    return _from_codebook(blocks, 4, blocks["indexes"], *_factors_and_signs(blocks["words"]))


def _iq3_s(blocks: HostArray) -> Unpacked:
    indexes = blocks["indexes"] | _split(blocks["high"], 1, 8).astype(np.uint16) << 8
    return _from_codebook(blocks, 1, indexes, _split(blocks["factors"], 4, 2), blocks["signs"])


def _factors_and_signs(words: HostArray) -> tuple[HostArray, HostArray]:
    """Splits words that hold four groups of seven signs, and then a factor of four bits."""
    return (words >> 28).astype(np.uint8), _EIGHT_SIGNS[_split(words, 7, 4)]


def _from_codebook(
    blocks: HostArray, divisor: int, indexes: HostArray, factors: HostArray, signs: HostArray
) -> Unpacked:
    """In the IQ2 and IQ3 types, a sub-block's scale is `scale * (2 * factor + 1) / divisor`."""
    return Unpacked(indexes.astype(np.uint16), blocks["scale"].astype(np.float32) / divisor, None, factors, signs)


def _scale_by(block_scale: HostArray, factors: HostArray) -> HostArray:
    product: HostArray = block_scale.astype(np.float32)[:, None] * factors
    return product


def _block(**fields: str) -> np.dtype[Any]:
    return np.dtype(list(fields.items()))


_Q4_K: Final = _block(scale="f2", minimum="f2", factors="12u1", low="128u1")
_Q5_K: Final = _block(scale="f2", minimum="f2", factors="12u1", high="32u1", low="128u1")
_Q6_K: Final = _block(low="128u1", high="64u1", factors="16i1", scale="f2")
_Q2_K: Final = _block(factors="16u1", low="64u1", scale="f2", minimum="f2")
_Q3_K: Final = _block(high="32u1", low="64u1", factors="8u1", high_factors="4u1", scale="f2")
_IQ4_XS: Final = _block(scale="f2", high_factors="2u1", factors="4u1", low="128u1")
_IQ2_XS: Final = _block(scale="f2", words="32u2", factors="8u1")
_IQ2_S: Final = _block(scale="f2", indexes="32u1", signs="32u1", high="8u1", factors="8u1")
_IQ3_XXS: Final = _block(scale="f2", indexes="64u1", words="8u4")
_IQ3_S: Final = _block(scale="f2", indexes="64u1", high="8u1", signs="32u1", factors="4u1")

TYPES: Final = {
    0: TensorType("F32", FLOAT32),
    1: TensorType("F16", FLOAT16),
    30: TensorType("BF16", BFLOAT16),
    8: TensorType("Q8_0", _block(scale="f2", codes="32u1"), 32, BlockFormat(INT8, _q8_0)),
    2: TensorType("Q4_0", _block(scale="f2", low="16u1"), 32, BlockFormat(INT4, _q4_0)),
    3: TensorType("Q4_1", _block(scale="f2", offset="f2", low="16u1"), 32, BlockFormat(INT4_OFFSET, _q4_1)),
    6: TensorType("Q5_0", _block(scale="f2", high="4u1", low="16u1"), 32, BlockFormat(INT5, _q5_0)),
    7: TensorType("Q5_1", _block(scale="f2", offset="f2", high="4u1", low="16u1"), 32, BlockFormat(INT5_OFFSET, _q5_1)),
    10: TensorType("Q2_K", _Q2_K, 256, BlockFormat(Q2_K, _q2_k)),
    11: TensorType("Q3_K", _Q3_K, 256, BlockFormat(Q3_K, _q3_k)),
    12: TensorType("Q4_K", _Q4_K, 256, BlockFormat(INT4_OFFSET, _q4_k)),
    13: TensorType("Q5_K", _Q5_K, 256, BlockFormat(INT5_OFFSET, _q5_k)),
    14: TensorType("Q6_K", _Q6_K, 256, BlockFormat(INT6, _q6_k)),
    16: TensorType("IQ2_XXS", _block(scale="f2", words="16u4"), 256, BlockFormat(IQ2_XXS, _iq2_xxs)),
    17: TensorType("IQ2_XS", _IQ2_XS, 256, BlockFormat(IQ2_XS, _iq2_xs)),
    22: TensorType("IQ2_S", _IQ2_S, 256, BlockFormat(IQ2_S, _iq2_s)),
    18: TensorType("IQ3_XXS", _IQ3_XXS, 256, BlockFormat(IQ3_XXS, _iq3_xxs)),
    21: TensorType("IQ3_S", _IQ3_S, 256, BlockFormat(IQ3_S, _iq3_s)),
    20: TensorType("IQ4_NL", _block(scale="f2", low="16u1"), 32, BlockFormat(IQ4_NL, _iq4_nl)),
    23: TensorType("IQ4_XS", _IQ4_XS, 256, BlockFormat(IQ4_XS, _iq4_xs)),
    39: TensorType("MXFP4", _block(exponent="u1", low="16u1"), 32, BlockFormat(GGUF_MXFP4, _mxfp4)),
}

# Unsupported types, listed so that the error can name them.
UNSUPPORTED_TYPES: Final = {
    9: "Q8_1",
    15: "Q8_K",
    19: "IQ1_S",
    **dict(enumerate(("I8", "I16", "I32", "I64", "F64", "IQ1_M"), 24)),
    **dict(enumerate(("TQ1_0", "TQ2_0"), 34)),
    **dict(enumerate(("NVFP4", "Q1_0"), 40)),
}
