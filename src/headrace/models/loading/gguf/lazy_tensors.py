"""The steps that undo what llama.cpp's converter does to a tensor. None of them reads a weight until it is needed."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import Quantized
from headrace.models.loading.gguf.raw_tensors import RawTensor
from headrace.models.weights.mapping import Shape

Order = NDArray[np.intp]  # for each row or column of the result, its index in the file


class LazyTensor(Struct, frozen=True):
    """A tensor of the original checkpoint, and how to get it from a GGUF file."""

    source: RawTensor
    shape: Shape
    read: Callable[[], HostMatrix]
    bits_per_weight: float | None = None  # None if `read` returns floats


def as_stored(raw: RawTensor) -> LazyTensor:
    return LazyTensor(raw, raw.shape, raw.read, raw.bits_per_weight)


def computed(shape: Shape, function: Callable[..., HostArray], *raws: RawTensor) -> LazyTensor:
    """Returns `function` of the tensors' float32 values, reshaped to `shape`."""
    return LazyTensor(raws[0], shape, lambda: function(*(raw.read_floats() for raw in raws)).reshape(shape))


def reshaped(raw: RawTensor, *shape: int) -> LazyTensor:
    """Restores the shape of a small tensor. One size may be -1, as in NumPy."""
    values, known = math.prod(raw.shape), abs(math.prod(shape))
    full_shape = tuple(values // known if size < 0 else size for size in shape)
    raw.expect_shape(full_shape if math.prod(full_shape) != values else raw.shape)
    return computed(full_shape, np.asarray, raw)


def without_norm_offset(raw: RawTensor) -> LazyTensor:
    """For a model that scales by 1 + weight in its norms, the converter stores the sum."""
    return computed(raw.shape, lambda values: values - np.float32(1), raw)


def a_log(raw: RawTensor, order: Order | None = None) -> LazyTensor:
    """Returns a recurrent layer's `A_log`, which the converter stores as -exp(A_log)."""

    def logarithm(values: HostArray) -> HostArray:
        # A head whose exp(A_log) underflowed to zero never decays, and neither does one with the smallest float.
        rates = np.maximum(-values.ravel(), np.finfo(np.float32).tiny)
        logarithms: HostArray = np.log(rates if order is None else rates[order], dtype=np.float64)
        return logarithms.astype(np.float32)

    return computed((math.prod(raw.shape),), logarithm, raw)


def reorder_rows(raw: RawTensor, order: Order) -> LazyTensor:
    raw.expect_shape((len(order), *raw.shape[1:]))
    return replace(as_stored(raw), read=partial(raw.read, order))


def reorder_column_heads(raw: RawTensor, head_order: Order, head_dim: int) -> LazyTensor:
    """Reorders the columns of an output projection, a head at a time."""
    raw.expect_shape((raw.shape[0], len(head_order) * head_dim))

    def read() -> HostMatrix:
        values, order = raw.read(), spread(head_order, head_dim)
        if not isinstance(values, Quantized):
            return values.take(order, axis=1)
        # If a head would split a block of weights, the columns stay as they are, and the layer permutes its input.
        moved = values.take_columns((head_order * head_dim).tolist(), head_dim)
        return moved or replace(values, order=order.argsort().astype(np.int32).tobytes())

    return replace(as_stored(raw), read=read)


def spread(head_order: Order, head_dim: int) -> Order:
    """Turns an order of heads into the order of their rows or columns."""
    return (head_order[:, None] * head_dim + np.arange(head_dim)).ravel()


def unpermute_heads(raw: RawTensor, head_dim: int) -> LazyTensor:
    """Restores the rows of a query or key projection, in which the converter makes RoPE's pairs adjacent."""
    if head_dim % 2 or raw.shape[0] % head_dim:
        return as_stored(raw)  # the model refuses this shape
    # The swap turns [heads, pairs, 2] into [heads, 2, pairs].
    return reorder_rows(raw, np.arange(raw.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())
