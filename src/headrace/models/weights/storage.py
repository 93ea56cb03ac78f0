"""Chooses the dtype or quantization scheme in which each matrix is stored, and converts values to it."""

from typing import Any, Final

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, round_to_bfloat16, widen
from headrace.backends.ops import HostArray, HostMatrix, Ops
from headrace.backends.quantized import INPUT_MULTIPLE, INT4, INT8, SCHEMES, Quantized, Scheme, dequantize
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError

# The dtype for each value of --dtype. With None, each tensor's own dtype decides.
DTYPES: Final = {
    "auto": None,
    "half": FLOAT16,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float": FLOAT32,
    "float32": FLOAT32,
}
# The values of --quantization that quantize while loading. The others only name the format that a checkpoint has.
LOAD_TIME_SCHEMES: Final = {"int8": INT8, "int4": INT4}


class StorageFormat(Struct, frozen=True):
    """How a matrix is stored: rounded to `dtype`, and then quantized if there is a `scheme`."""

    dtype: np.dtype[Any]
    scheme: Scheme | None = None
    order: bytes = b""  # GPTQ's activation order; see `Quantized.order`

    @property
    def name(self) -> str:
        return self.scheme.name if self.scheme else self.dtype.name

    def nbytes(self, count: int) -> int:
        return int(count * self.scheme.bits_per_weight / 8) if self.scheme else count * self.dtype.itemsize

    def convert(self, ops: Ops, name: str, values: HostMatrix) -> HostMatrix:
        """Converts `values` to this format. `name` is the tensor's name, for error messages.

        The first load and later weight updates both call this method, so equal values are always stored as equal bits.
        """
        if isinstance(values, Quantized) and (values.scheme, values.order) == (self.scheme, self.order):
            return replace(values, order=b"")
        if self.order or (self.scheme and replace(self.scheme, a16=False) not in SCHEMES):
            form = f"{self.name} with an activation order" if self.order else self.name
            raise LaunchError(
                f"{name} is stored as {form}, so only a checkpoint quantized in the same way can replace it"
            )
        rounded = _round_to(dequantize(values), self.dtype)
        if rounded is None:
            raise LaunchError(f"{name} holds values too large for {self.dtype.name}")
        if self.scheme is None:
            return rounded
        return replace(ops.quantize(rounded, replace(self.scheme, a16=False)), scheme=self.scheme)


def storage_of(values: HostMatrix) -> StorageFormat:
    return (
        StorageFormat(FLOAT32, values.scheme, values.order)
        if isinstance(values, Quantized)
        else StorageFormat(values.dtype)
    )


class Precision(Struct, frozen=True):
    """The --dtype and --quantization flags. Where they are unset, storage follows the checkpoint."""

    dtype: np.dtype[Any] | None = None
    scheme: Scheme | None = None

    def nbytes(self, count: int) -> int:
        """Estimates the size of `count` weights before they are read."""
        return StorageFormat(self.dtype or FLOAT16, self.scheme).nbytes(count)

    def round(self, name: str, values: HostMatrix) -> HostMatrix:
        """Rounds to --dtype. With "auto", float32 becomes float16 unless a value would overflow."""
        if isinstance(values, Quantized):
            return values
        rounded = _round_to(values, self.dtype or (FLOAT16 if values.dtype == FLOAT32 else values.dtype))
        if rounded is None and self.dtype:
            raise LaunchError(f"{name} holds values too large for {self.dtype.name}; use --dtype auto")
        return values if rounded is None else rounded

    def storage(self, rounded: HostMatrix, is_embedding: bool) -> StorageFormat:
        """Chooses a matrix's format. Embeddings and the LM head lose too much accuracy in int4, so they use int8."""
        if self.scheme is None or isinstance(rounded, Quantized) or rounded.shape[1] % INPUT_MULTIPLE:
            return storage_of(rounded)
        return StorageFormat(rounded.dtype, INT8 if is_embedding else self.scheme)


def precision_of(args: ModelArgs, needs_range: bool = False) -> Precision:
    """Returns the precision that the flags ask for.

    Pass `needs_range` for a model that overflows float16, so that `--dtype auto` means bfloat16.
    """
    scheme = LOAD_TIME_SCHEMES.get(args.quantization or "")
    return Precision(DTYPES[args.dtype] or (BFLOAT16 if needs_range else None), scheme)


def _round_to(values: HostArray, dtype: np.dtype[Any]) -> HostArray | None:
    """Returns `values` in `dtype`, or None if one would overflow."""
    if values.dtype == dtype:
        return values
    if dtype == BFLOAT16:
        return round_to_bfloat16(widen(values))
    try:
        with np.errstate(over="raise"):
            return widen(values).astype(dtype, copy=False)
    except FloatingPointError:
        return None
