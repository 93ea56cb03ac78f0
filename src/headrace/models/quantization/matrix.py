"""What every format comes down to: codes, and a scale for each group of them."""

from collections.abc import Callable, Collection, Iterator
from typing import Final

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import (
    CODE_VALUES,
    FP8,
    FP8_32,
    INPUT_MULTIPLE,
    INT4,
    INT4_OFFSET,
    INT8,
    MXFP4,
    Quantized,
    Scheme,
)
from headrace.core.errors import LaunchError
from headrace.models.loading.tensors import Safetensors

Codes = NDArray[np.uint8]
Groups = NDArray[np.integer]  # for each input, the column of the scales that applies to it
Floats = NDArray[np.float32]

_E8M0_BIAS: Final = 127
_LARGEST_POWER: Final = 13  # so that every MXFP4 weight fits in float16; gpt-oss-20b's reach 9
_LARGEST_SCALE: Final = float(np.finfo(np.float16).max) / 256  # so that an offset fits in float16 too


class Packed(Struct, frozen=True):
    """A matrix that several tensors hold between them."""

    name: str
    shape: tuple[int, int]
    bits_per_weight: float  # once loaded
    read: Callable[[], HostMatrix]  # in float32 if no scheme holds it exactly
    sources: list[str]  # the tensors that it accounts for, whether or not they exist


class Format(Struct, frozen=True, kw_only=True):
    """The fields of a `quantization_config`. Which modules are quantised shows in the tensors themselves."""

    def check(self) -> None:
        """Refuse, by name, what the fields' types cannot."""

    def matrices(self, files: Safetensors) -> Iterator[Packed]:
        raise NotImplementedError


def modules_with(files: Safetensors, suffix: str) -> Iterator[str]:
    return (name.removesuffix(suffix) for name in files.shapes() if name.endswith(suffix))


def unpack(words: HostArray, bits: int) -> Codes:
    """Along the last axis, from the lowest bits up. `bits` is 4 or 8."""
    octets: Codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def spread(name: str, length: int, count: int, sizes: Collection[int]) -> Groups:
    """Which of `count` scales applies to each of `length` values. `sizes` are the runs that the config declares."""
    for size in sorted({1, length, *sizes}, key=lambda size: size < 1 or length % size > 0):
        if size > 0 and -(-length // size) == count:
            return np.arange(length) // size
    raise LaunchError(f"{name} has {count} scales for {length} values, which quantization_config does not explain")


def read_grid(files: Safetensors, name: str, shape: tuple[int, int], sizes: Collection[int]) -> tuple[Floats, Groups]:
    """Scales for the whole matrix, each output, or each block, as a row for each output."""
    saved = widen(files.read(name, files.shape(name)))
    if saved.ndim > 2 or not saved.size:
        raise LaunchError(f"{name} has shape {list(saved.shape)}, which is no grid of scales")
    grid = saved if saved.ndim == 2 else saved.reshape(-1, 1)
    return grid[spread(name, shape[0], len(grid), sizes)], spread(name, shape[1], grid.shape[1], sizes)


def integer_scheme(bits: int, symmetric: bool) -> Scheme:
    return replace(INT8 if bits == 8 else INT4 if symmetric else INT4_OFFSET, fine=True)


def integers(name: str, codes: Codes, bits: int, scales: Floats, zeros: Codes | None, groups: Groups) -> HostMatrix:
    """A weight is `scale * (code - zero)`. Without `zeros`, zero is the middle code."""
    if not np.abs(scales).max() < _LARGEST_SCALE:
        raise LaunchError(f"{name} has scales that are not finite, or implausibly large")
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise LaunchError(f"the g_idx of {name} names groups that have no scales")
    middle = 1 << bits - 1
    zeros = np.full(scales.shape, middle, np.uint8) if zeros is None else zeros
    symmetric, order = bool((zeros == middle).all()), np.argsort(groups, kind="stable")
    blocks = _blocks(groups[order], INPUT_MULTIPLE)
    if blocks is None or (bits == 8 and not symmetric):
        return (codes.astype(np.float32) - zeros[:, groups]) * scales[:, groups]
    in_order = bool((np.diff(groups) >= 0).all())
    halves = scales.astype(np.float16)
    return Quantized(
        integer_scheme(bits, symmetric),
        codes if in_order else codes.take(order, axis=1),
        halves.take(blocks, axis=1),
        None if symmetric else (-widen(halves) * zeros).astype(np.float16).take(blocks, axis=1),
        b"" if in_order else order.astype(np.int32).tobytes(),
    )


def fp8(name: str, codes: Codes, scales: Floats, groups: Groups) -> HostMatrix:
    if not np.isfinite(scales).all() or codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
        raise LaunchError(f"{name} holds values that are not finite")
    for scheme in (FP8, FP8_32):
        if (blocks := _blocks(groups, scheme.block)) is not None:
            return Quantized(scheme, codes, scales.take(blocks, axis=1))
    return CODE_VALUES["e4m3"][codes] * scales[:, groups]


def mxfp4(name: str, pairs: Codes, exponents: Codes) -> Quantized:
    """A scale below float16's range belongs to weights under 4e-7, which become zero."""
    if exponents.max() > _E8M0_BIAS + _LARGEST_POWER:
        raise LaunchError(f"{name} has scales that are not finite, or implausibly large")
    powers = np.exp2(np.minimum(np.arange(256.0) - _E8M0_BIAS, _LARGEST_POWER)).astype(np.float16)
    return Quantized(MXFP4, unpack(pairs, 4), powers[exponents])


def _blocks(groups: Groups, block: int) -> Groups | None:
    """The group of each block of inputs, if no block has two."""
    whole = len(groups) % block == 0 and np.array_equal(groups[::block], groups[block - 1 :: block])
    return groups[::block] if whole else None
