"""Weights as small codes with a scale for each block of inputs. GGUF's types take this form too."""

from typing import Final, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.dtypes import HostArray


class Scheme(Struct, frozen=True):
    bits: int
    block: int
    offsets: bool
    code: Literal["integer", "e4m3", "e2m1"] = "integer"
    fine: bool = False  # integers whose activations must not be rounded to 8 bits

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

# These only ever come from a checkpoint. FP8 has float32 scales, and its activations are not quantised.
FP8: Final = Scheme(8, 128, offsets=False, code="e4m3")
FP8_32: Final = Scheme(8, 32, offsets=False, code="e4m3")  # where 128 does not divide the inputs, or a scale's run
MXFP4: Final = Scheme(4, 32, offsets=False, code="e2m1")
FLOAT_SCHEMES: Final = (FP8, FP8_32, MXFP4)
FINE_SCHEMES: Final = tuple(replace(scheme, fine=True) for scheme in (INT8, INT4, INT4_OFFSET))

INPUT_MULTIPLE: Final = 32  # of any quantised matrix


def _small_floats(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each code: a sign, an exponent and a mantissa, with subnormals and no infinity."""
    exponents, mantissas = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = np.ldexp((exponents > 0) + mantissas / (1 << mantissa_bits), np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


# By code. The two NaNs of e4m3, 0x7F and 0xFF, are refused at load and never reach a backend.
CODE_VALUES: Final = {"e4m3": _small_floats(4, 3), "e2m1": _small_floats(2, 1)}


class Quantized(Struct, frozen=True):
    """An integer weight is `scale * code + offset`, or where there are no offsets, `scale * (code - 2 ** (bits - 1))`.
    Any other is `scale * CODE_VALUES[scheme.code][code]`."""

    scheme: Scheme  # one of `SCHEMES`, `FINE_SCHEMES` or `FLOAT_SCHEMES`
    codes: NDArray[np.uint8]  # [outputs, inputs], one to a byte
    scales: HostArray  # [outputs, inputs / block], in float16 but for FP8
    offsets: NDArray[np.float16] | None = None
    order: bytes = b""  # see `inputs_in`; a backend is given none

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def rows(self, rows: slice) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets[rows]
        return Quantized(self.scheme, self.codes[rows], self.scales[rows], offsets, self.order)

    def columns(self, span: range) -> "Quantized | None":
        """None where that would cut a block, or mix up an order."""
        if self.order or span.start % INPUT_MULTIPLE or span.stop % INPUT_MULTIPLE:
            return None
        scheme, scales = self.scheme, self.scales
        if span.start % scheme.block or span.stop % scheme.block:
            scheme, scales = FP8_32, scales.repeat(FP8.block // FP8_32.block, axis=1)
        blocks = slice(span.start // scheme.block, span.stop // scheme.block)
        offsets = None if self.offsets is None else self.offsets[:, blocks]
        return Quantized(scheme, self.codes[:, span.start : span.stop], scales[:, blocks], offsets)


def inputs_in(order: bytes) -> NDArray[np.int32]:
    """The input that each column is for. GPTQ's activation order sorts them, so that a block has one scale."""
    return np.frombuffer(order, np.int32)


def dense(values: HostArray | Quantized) -> HostArray:
    """Float32 if `values` is quantised, and otherwise `values` itself."""
    if not isinstance(values, Quantized):
        return values
    if values.order:
        return dense(replace(values, order=b"")).take(inputs_in(values.order).argsort(), axis=1)
    blocks, scales = values.codes.reshape(*values.scales.shape, -1), values.scales[..., None]
    if values.scheme.code != "integer":
        return np.reshape(CODE_VALUES[values.scheme.code][blocks] * scales, values.shape)
    codes = blocks.astype(np.float32)
    if values.offsets is None:
        return ((codes - (1 << values.scheme.bits - 1)) * scales).reshape(values.shape)
    return (codes * scales + values.offsets[..., None]).reshape(values.shape)
