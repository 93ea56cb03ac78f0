"""The form in which each matrix is kept."""

from typing import Any, Final

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, round_to_bfloat16, widen
from headrace.backends.ops import HostArray, HostMatrix, Ops
from headrace.backends.quantized import FLOAT_SCHEMES, INPUT_MULTIPLE, INT4, INT8, Quantized, Scheme, dense
from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError

# By the values of `--dtype`. None leaves the choice to each tensor.
DTYPES: Final = {
    "auto": None,
    "half": FLOAT16,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float": FLOAT32,
    "float32": FLOAT32,
}
_SCHEMES: Final = {None: None, "int8": INT8, "int4": INT4}


class Storage(Struct, frozen=True):
    """Values are rounded to `dtype`, and then quantised if there is a `scheme`."""

    dtype: np.dtype[Any]
    scheme: Scheme | None = None
    order: bytes = b""  # as in `Quantized`

    @property
    def name(self) -> str:
        return self.scheme.name if self.scheme else self.dtype.name

    def nbytes(self, values: int) -> int:
        return int(values * self.scheme.bits_per_weight / 8) if self.scheme else values * self.dtype.itemsize

    def convert(self, ops: Ops, name: str, values: HostMatrix) -> HostMatrix:
        """A load and an update both come through here, so that the same values give the same bits."""
        if isinstance(values, Quantized) and (values.scheme, values.order) == (self.scheme, self.order):
            return replace(values, order=b"")
        if self.order or self.scheme in FLOAT_SCHEMES:
            form = f"{self.name}{' with an activation order' * bool(self.order)}"
            raise LaunchError(
                f"{name} is held as {form}, so only a checkpoint quantised in the same way can replace it"
            )
        rounded = _rounded(dense(values), self.dtype)
        if rounded is None:
            raise LaunchError(f"{name} holds values too large for {self.dtype.name}")
        if self.scheme is None:
            return rounded
        return replace(ops.quantize(rounded, replace(self.scheme, fine=False)), scheme=self.scheme)


def storage_of(values: HostMatrix) -> Storage:
    return Storage(FLOAT32, values.scheme, values.order) if isinstance(values, Quantized) else Storage(values.dtype)


class Precision(Struct, frozen=True):
    """What the launch asked for. What it leaves open follows the checkpoint."""

    dtype: np.dtype[Any] | None = None
    scheme: Scheme | None = None

    def nbytes(self, values: int) -> int:
        """An estimate, for before the weights are read."""
        return Storage(self.dtype or FLOAT16, self.scheme).nbytes(values)

    def round(self, name: str, values: HostMatrix) -> HostMatrix:
        if isinstance(values, Quantized):
            return values
        rounded = _rounded(values, self.dtype or (FLOAT16 if values.dtype == FLOAT32 else values.dtype))
        if rounded is None and self.dtype:
            raise LaunchError(f"{name} holds values too large for {self.dtype.name}; use --dtype auto")
        return values if rounded is None else rounded

    def storage(self, rounded: HostMatrix, vocabulary: bool) -> Storage:
        """Four bits cost the embeddings and the output head too much, so they keep eight."""
        if self.scheme is None or isinstance(rounded, Quantized) or rounded.shape[1] % INPUT_MULTIPLE:
            return storage_of(rounded)
        return Storage(rounded.dtype, INT8 if vocabulary else self.scheme)


def precision_of(args: ServerArgs, needs_range: bool = False) -> Precision:
    """With `needs_range`, `--dtype auto` means bfloat16, whatever the checkpoint holds."""
    return Precision(DTYPES[args.dtype] or (BFLOAT16 if needs_range else None), _SCHEMES[args.quantization])


def _rounded(values: HostArray, dtype: np.dtype[Any]) -> HostArray | None:
    """None if a value would overflow."""
    if values.dtype == dtype:
        return values
    if dtype == BFLOAT16:
        return round_to_bfloat16(widen(values))
    try:
        with np.errstate(over="raise"):
            return widen(values).astype(dtype, copy=False)
    except FloatingPointError:
        return None
