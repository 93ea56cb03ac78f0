"""Block-quantized weights, to which GGUF types are also converted.

A *code* is a quantized weight as it is stored: a small integer, or the bits of a small float. Each block of consecutive
inputs has a scale, and in some schemes an offset, that turn its codes into weights.
"""

from typing import Final, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.dtypes import HostArray


class Scheme(Struct, frozen=True):
    bits: int
    block: int  # the number of weights that share a scale, also known as the group size
    offsets: bool  # whether each block has an offset, which makes the quantization asymmetric
    code: Literal["integer", "e4m3", "e2m1"] = "integer"
    a16: bool = False  # integer weights whose activations keep 16 bits (W4A16, W8A16) instead of being rounded to 8

    @property
    def name(self) -> str:
        return {"integer": f"int{self.bits}", "e4m3": "fp8", "e2m1": "mxfp4"}[self.code]

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (32 if self.offsets or self.code == "e4m3" else 16) / self.block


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

INPUT_MULTIPLE: Final = 32  # a quantized matrix's number of inputs is a multiple of this


def _small_floats(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """Returns the value of each code of a float format with subnormals and no infinity."""
    exponents, mantissas = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = np.ldexp((exponents > 0) + mantissas / (1 << mantissa_bits), np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


# The value of each code. The two NaNs of e4m3, 0x7F and 0xFF, are rejected at load and never reach a backend.
CODE_VALUES: Final = {"e4m3": _small_floats(4, 3), "e2m1": _small_floats(2, 1)}


class Quantized(Struct, frozen=True):
    """A quantized `[outputs, inputs]` matrix.

    An integer weight is `scale * code + offset`, or without offsets, `scale * (code - 2 ** (bits - 1))`. A
    floating-point weight is `scale * CODE_VALUES[scheme.code][code]`.
    """

    scheme: Scheme  # one of `SCHEMES`, `A16_SCHEMES` or `FLOAT_SCHEMES`
    codes: NDArray[np.uint8]  # [outputs, inputs], one code in each byte
    scales: HostArray  # [outputs, inputs / block], in float16, or float32 for FP8
    offsets: NDArray[np.float16] | None = None
    order: bytes = b""  # see `input_permutation`; always empty in a matrix that a backend receives

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def rows(self, rows: slice | NDArray[np.intp]) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets[rows]
        return Quantized(self.scheme, self.codes[rows], self.scales[rows], offsets, self.order)

    def columns(self, columns: range) -> "Quantized | None":
        """Returns a range of the columns, or None if the range would split a block or the columns are permuted."""
        if self.order or columns.start % INPUT_MULTIPLE or columns.stop % INPUT_MULTIPLE:
            return None
        scheme, scales = self.scheme, self.scales
        if columns.start % scheme.block or columns.stop % scheme.block:
            # Only FP8's blocks of 128 can be split here. Each becomes four blocks of 32 with the same scale.
            scheme, scales = FP8_32, scales.repeat(FP8.block // FP8_32.block, axis=1)
        blocks = slice(columns.start // scheme.block, columns.stop // scheme.block)
        offsets = None if self.offsets is None else self.offsets[:, blocks]
        return Quantized(scheme, self.codes[:, columns.start : columns.stop], scales[:, blocks], offsets)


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
    # The codes become [outputs, blocks, weights of a block], and the scales [outputs, blocks, 1].
    blocks, scales = values.codes.reshape(*values.scales.shape, -1), values.scales[..., None]
    if values.scheme.code != "integer":
        return np.reshape(CODE_VALUES[values.scheme.code][blocks] * scales, values.shape)
    codes = blocks.astype(np.float32)
    if values.offsets is None:
        return ((codes - (1 << values.scheme.bits - 1)) * scales).reshape(values.shape)
    return (codes * scales + values.offsets[..., None]).reshape(values.shape)
