"""Weights as small integers with a scale for each block of inputs. GGUF's types take this form too."""

from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.dtypes import HostArray


class Scheme(Struct, frozen=True):
    bits: int
    block: int
    offsets: bool

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (32 if self.offsets else 16) / self.block


INT8: Final = Scheme(8, 32, offsets=False)
INT6: Final = Scheme(6, 16, offsets=False)
INT5: Final = Scheme(5, 32, offsets=False)
INT4: Final = Scheme(4, 32, offsets=False)
INT5_OFFSET: Final = Scheme(5, 32, offsets=True)
INT4_OFFSET: Final = Scheme(4, 32, offsets=True)
SCHEMES: Final = (INT8, INT6, INT5, INT4, INT5_OFFSET, INT4_OFFSET)

INPUT_MULTIPLE: Final = 32  # of any quantised matrix


class Quantized(Struct, frozen=True):
    """A weight is `scale * code + offset`, or where there are no offsets, `scale * (code - 2 ** (bits - 1))`."""

    scheme: Scheme  # one of `SCHEMES`
    codes: NDArray[np.uint8]  # [outputs, inputs], one to a byte
    scales: NDArray[np.float16]  # [outputs, inputs / block]
    offsets: NDArray[np.float16] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


def dense(values: HostArray | Quantized) -> HostArray:
    """Float32 if `values` is quantised, and otherwise `values` itself."""
    if not isinstance(values, Quantized):
        return values
    codes = values.codes.reshape(*values.scales.shape, -1).astype(np.float32)
    scales = values.scales[..., None]
    if values.offsets is None:
        return ((codes - (1 << values.scheme.bits - 1)) * scales).reshape(values.shape)
    return (codes * scales + values.offsets[..., None]).reshape(values.shape)
