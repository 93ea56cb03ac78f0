"""Block-quantized weights, to which GGUF types are also converted.

A *code* is a quantized weight as it is stored: a small integer, the bits of a small float, or an index into a table.
Each block of consecutive inputs has a scale, and in some schemes an offset, that turn its codes into weights.

The smallest schemes store their scales in two levels. A block then has only a *factor* of a few bits, and its scale is
that factor times the float32 scale of its *superblock*, which is a run of blocks or the whole row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Final, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.codebooks import CODEBOOKS, codebook_entries
from headrace.backends.dtypes import HostArray

Code = Literal["integer", "e4m3", "e2m1", "iq4", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
Factor = Literal["none", "int8", "odd", "nibbles", "e4m3", "e8m0", "float16"]  # `FACTOR_VALUES` explains these


class Scheme(Struct, frozen=True):
    bits: int  # the bits that a backend stores for one code
    block: int  # the number of weights that share a scale, also known as the group size
    offsets: bool  # whether each block has an offset, which makes the quantization asymmetric
    code: Code = "integer"
    a16: bool = False  # integer weights whose activations keep 16 bits (W4A16, W8A16) instead of being rounded to 8
    factor: Factor = "none"
    superblock: int = 0  # with factors, the number of weights in a superblock, or 0 for the whole row

    @property
    def name(self) -> str:
        fp4 = "nvfp4" if self.factor == "e4m3" else "mxfp4"
        return {"integer": f"int{self.bits}", "e4m3": "fp8", "e2m1": fp4}.get(self.code, self.code)

    @property
    def weights_per_code(self) -> int:
        """This is 1, except that a code which indexes a codebook stands for 4 or 8 weights."""
        return CODEBOOKS[self.code].weights_per_entry if self.code in CODEBOOKS else 1

    @property
    def factor_bits(self) -> int:
        # The "odd" factors have four bits, but those of 32 weights always fill a byte.
        return {"none": 0, "odd": self.block // 4, "float16": 16}.get(self.factor, 8)

    @property
    def bits_per_weight(self) -> float:
        """The size in a backend's memory. A scale for a whole row is too small to count."""
        if self.factor == "none":
            return self.bits + (32 if self.offsets or self.code == "e4m3" else 16) / self.block
        sign_bits = self.code in CODEBOOKS
        scale_bits = 32 * (1 + self.offsets) / self.superblock if self.superblock else 0
        return self.bits / self.weights_per_code + sign_bits + self.factor_bits / self.block + scale_bits


INT8: Final = Scheme(8, 32, offsets=False)
INT6: Final = Scheme(6, 16, offsets=False)
INT5: Final = Scheme(5, 32, offsets=False)
INT4: Final = Scheme(4, 32, offsets=False)
INT5_OFFSET: Final = Scheme(5, 32, offsets=True)
INT4_OFFSET: Final = Scheme(4, 32, offsets=True)
SCHEMES: Final = (INT8, INT6, INT5, INT4, INT5_OFFSET, INT4_OFFSET)

# These schemes only come from checkpoints. FP8 has float32 scales, and its activations are not quantized.
FP8: Final = Scheme(8, 128, offsets=False, code="e4m3")
FP8_32: Final = Scheme(8, 32, offsets=False, code="e4m3")  # for inputs or scale blocks that 128 does not divide
MXFP4: Final = Scheme(4, 32, offsets=False, code="e2m1")
FLOAT_SCHEMES: Final = (FP8, FP8_32, MXFP4)
A16_SCHEMES: Final = tuple(replace(scheme, a16=True) for scheme in (INT8, INT4, INT4_OFFSET))

# The schemes with two levels of scales, which also only come from checkpoints. All but NVFP4 are GGUF's types.
Q2_K: Final = Scheme(2, 16, offsets=True, factor="nibbles", superblock=256)
Q3_K: Final = Scheme(3, 16, offsets=False, factor="int8", superblock=256)
IQ4_XS: Final = Scheme(4, 32, offsets=False, code="iq4", factor="int8", superblock=256)
IQ4_NL: Final = Scheme(4, 32, offsets=False, code="iq4", factor="float16")
GGUF_MXFP4: Final = Scheme(4, 32, offsets=False, code="e2m1", factor="e8m0")
NVFP4: Final = Scheme(4, 16, offsets=False, code="e2m1", a16=True, factor="e4m3")
IQ2_XXS: Final = Scheme(8, 32, offsets=False, code="iq2_xxs", factor="odd", superblock=256)
IQ2_XS: Final = Scheme(10, 16, offsets=False, code="iq2_xs", factor="odd", superblock=256)  # its codes need only 9 bits
IQ2_S: Final = Scheme(10, 16, offsets=False, code="iq2_s", factor="odd", superblock=256)
IQ3_XXS: Final = Scheme(8, 32, offsets=False, code="iq3_xxs", factor="odd", superblock=256)
IQ3_S: Final = Scheme(9, 32, offsets=False, code="iq3_s", factor="odd", superblock=256)
SUPERBLOCK_SCHEMES: Final = (Q2_K, Q3_K, IQ4_XS, IQ4_NL, GGUF_MXFP4, NVFP4, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)

INPUT_MULTIPLE: Final = 32  # a quantized matrix's number of inputs is a multiple of this


def _small_floats(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """Returns the value of each code of a float format with subnormals and no infinity."""
    exponents, mantissas = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = np.ldexp((exponents > 0) + mantissas / (1 << mantissa_bits), np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


# The value of each code. The two NaNs of e4m3, 0x7F and 0xFF, are rejected at load and never reach a backend.
CODE_VALUES: Final = {
    "e4m3": _small_floats(4, 3),
    "e2m1": _small_floats(2, 1),
    "iq4": np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32),
}

_BYTES: Final = np.arange(256, dtype=np.uint8)
# The value of each factor that is stored in a byte. A "float16" factor is its own value.
FACTOR_VALUES: Final = {
    "int8": _BYTES.view(np.int8).astype(np.float32),
    "odd": 2 * _BYTES[:16].astype(np.float32) + 1,
    "nibbles": (_BYTES & 15).astype(np.float32),  # the high nibble is the factor of the block's offset
    "e4m3": CODE_VALUES["e4m3"][:127],  # never negative or NaN
    "e8m0": (_BYTES.astype(np.uint32) << 23).view(np.float32),  # 2 ** (byte - 127), except that 0 is zero
}


class Quantized(Struct, frozen=True):
    """A quantized `[outputs, inputs]` matrix.

    An integer weight is `scale * code + offset`, or without offsets, `scale * (code - 2 ** (bits - 1))`. With a
    codebook, a code selects the magnitudes of several weights, and each is multiplied by its sign and by `scale`. Any
    other weight is `scale * CODE_VALUES[scheme.code][code]`.
    """

    scheme: Scheme  # one of the schemes above, or one that `take_columns` derived from it
    codes: HostArray  # [outputs, inputs] in uint8, or with a codebook, [outputs, inputs / weights per code] in uint16
    # Without factors, these two are [outputs, blocks], in float16, or float32 for FP8. With factors, they are
    # [outputs, superblocks], in float32.
    scales: HostArray
    offsets: HostArray | None = None
    order: bytes = b""  # see `input_permutation`; always empty in a matrix that a backend receives
    factors: HostArray | None = None  # [outputs, blocks], in uint8 or float16
    signs: HostArray | None = None  # with a codebook, [outputs, inputs / 8]: a bit for each weight, set if negative

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.codes), self.codes.shape[1] * self.scheme.weights_per_code

    def is_finite(self) -> bool:
        """Returns whether all scales and offsets are finite."""
        parts = [self.scales, self.offsets, self.factors if self.scheme.factor == "float16" else None]
        if self.scheme.factor == "e8m0" and self.factors is not None:
            parts.append(FACTOR_VALUES["e8m0"][self.factors.max()])
        return all(np.isfinite(part).all() for part in parts if part is not None)

    def map_arrays(self, change: Callable[[HostArray], HostArray]) -> "Quantized":
        """Returns the matrix with `change` applied to each of its arrays, all of which have a row for each output."""
        arrays = {name: getattr(self, name) for name in ("codes", "scales", "offsets", "factors", "signs")}
        return replace(self, **{name: change(array) for name, array in arrays.items() if array is not None})

    def rows(self, rows: slice | NDArray[np.integer]) -> "Quantized":
        return self.map_arrays(lambda array: array[rows])

    def columns(self, columns: range) -> "Quantized | None":
        """Returns a range of the columns, or None if the range would split a block or the columns are permuted."""
        return self.take_columns([columns.start], len(columns))

    def take_columns(self, starts: Sequence[int], width: int) -> "Quantized | None":
        """Joins the runs of `width` columns that begin at `starts`. Returns None in the same cases as `columns`."""
        alignment, inputs = math.gcd(width, *starts), self.shape[1]
        if self.order or alignment % INPUT_MULTIPLE:
            return None

        def take(array: HostArray) -> HostArray:
            step = inputs // array.shape[1]  # the number of inputs that one element covers
            return np.hstack([array[:, start // step : (start + width) // step] for start in starts])

        taken = self._with_scales_aligned_to(alignment).map_arrays(take)
        has_row_scales = self.factors is not None and not self.scheme.superblock
        return replace(taken, scales=self.scales) if has_row_scales else taken

    def _with_scales_aligned_to(self, alignment: int) -> "Quantized":
        """Splits FP8's blocks of 128, or superblocks, so that none spans a multiple of `alignment`."""
        if alignment % self.scheme.block:
            scheme, repeats = FP8_32, FP8.block // FP8_32.block
        elif self.scheme.superblock and alignment % self.scheme.superblock:
            scheme = replace(self.scheme, superblock=math.gcd(alignment, self.scheme.superblock))
            repeats = self.scheme.superblock // scheme.superblock
        else:
            return self
        offsets = None if self.offsets is None else self.offsets.repeat(repeats, axis=1)
        return replace(self, scheme=scheme, scales=self.scales.repeat(repeats, axis=1), offsets=offsets)


def input_permutation(order: bytes) -> NDArray[np.int32]:
    """Decodes `Quantized.order`: returns, for each stored column, the index of the input that it multiplies.

    With GPTQ's act-order, the inputs that share a scale are not consecutive. Such a matrix is stored with its columns
    reordered, so that each block of consecutive columns has one scale.
    """
    return np.frombuffer(order, np.int32)


def dequantize(values: HostArray | Quantized) -> HostArray:
    """Returns quantized weights as float32, and any other weights unchanged."""
    if not isinstance(values, Quantized):
        return values
    if values.order:
        return dequantize(replace(values, order=b"")).take(input_permutation(values.order).argsort(), axis=1)
    scales, offsets = _block_scales(values)
    blocks = _decode(values).reshape(*scales.shape, -1)  # [outputs, blocks, weights of a block]
    blocks *= scales[..., None]
    if offsets is not None:
        blocks += offsets[..., None]
    return blocks.reshape(values.shape)


def _decode(values: Quantized) -> NDArray[np.float32]:
    """Returns a new array of the weights before they are scaled."""
    scheme = values.scheme
    if values.signs is not None:
        magnitudes = codebook_entries(scheme.code)[values.codes].reshape(values.shape)
        negative = np.unpackbits(values.signs, axis=1, bitorder="little")
        return np.where(negative, -magnitudes, magnitudes).astype(np.float32)
    if scheme.code != "integer":
        return CODE_VALUES[scheme.code][values.codes]
    return values.codes.astype(np.float32) - (0 if scheme.offsets else 1 << scheme.bits - 1)


def _block_scales(values: Quantized) -> tuple[HostArray, HostArray | None]:
    """Returns each block's scale and offset, with shape [outputs, blocks]."""
    factors, kind = values.factors, values.scheme.factor
    if factors is None:
        return values.scales, values.offsets
    repeats = factors.shape[1] // values.scales.shape[1]
    scales = values.scales.repeat(repeats, axis=1) * (factors if kind == "float16" else FACTOR_VALUES[kind][factors])
    return scales, None if values.offsets is None else values.offsets.repeat(repeats, axis=1) * (factors >> 4)
