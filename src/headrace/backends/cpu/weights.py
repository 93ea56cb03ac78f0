"""Packs weights for the native kernels, and changes them under a program that has been recorded."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Final, cast

import numpy as np
from numpy.typing import NDArray

from headrace import _native as native
from headrace.backends.dtypes import round_to_bfloat16, widen
from headrace.backends.ops import (
    Expert,
    GatedActivation,
    HostArray,
    HostMatrix,
    LoraWeights,
    Matrix,
    MoeRouting,
    MoeWeights,
    Vector,
    WeightChange,
)
from headrace.backends.quantized import FP8, FP8_32, MXFP4, SCHEMES, Quantized, Scheme

_FLOAT_CODES: Final = {MXFP4: native.Format.mxfp4, FP8: native.Format.fp8, FP8_32: native.Format.fp8_by_32}


class CpuWeights:
    def __init__(self, device: native.Device, bfloat16_dots: bool) -> None:
        self._bfloat16_dots = bfloat16_dots
        self._device = device

    def quantize(self, values: HostArray, scheme: Scheme) -> Quantized:
        codes = np.empty(values.shape, np.uint8)
        scales = np.empty((len(values), values.shape[1] // scheme.block), np.float16)
        offsets = np.empty(scales.shape if scheme.offsets else 0, np.float16)
        halves = scales.view(np.uint16), offsets.view(np.uint16)
        self._device.quantize(_float_format(values), _raw(values), _quantized_format(scheme), codes, *halves)
        return Quantized(scheme, codes, scales, offsets if scheme.offsets else None)

    def matrix(self, parts: Sequence[HostMatrix]) -> Matrix:
        return Matrix(native.Matrix(list(map(self._band, parts)), False))

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        return Matrix(native.Matrix([self._band(gate), self._band(up)], True))

    def vector(self, values: HostArray) -> Vector:
        return Vector(native.Vector(np.array(values, np.float32)))

    def mixture(self, experts: Sequence[Expert], routing: MoeRouting, activation: GatedActivation) -> MoeWeights:
        scoring, bias = native.Scoring[routing.scoring], cast(native.Vector | None, routing.bias)
        rules = native.Routing(
            routing.chosen, scoring, routing.renormalize, routing.scale, bias, routing.groups, routing.kept_groups
        )
        return MoeWeights(native.Mixture(list(map(_expert, experts)), rules, native.Activation[activation]))

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        """The change ends up holding the old weights, so they are freed wherever it is dropped."""
        return partial(cast(native.Matrix, matrix).swap_band, part, self._band(values))

    def assignment(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange:
        return partial(cast(native.Vector, vector).assign, start, values.copy())

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        packed = cast(native.Matrix, matrix)
        pairs = [self._low_rank(pair, band) if pair else None for pair, band in zip(parts, packed.bands, strict=True)]
        return partial(packed.set_adapter, slot, pairs)

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        packed = cast(native.Matrix, matrix)
        values = np.empty((min(rows, packed.bands[part].outputs), packed.inputs), np.float32)
        packed.bands[part].read_rows(values)
        return values

    def stow(self, matrices: Sequence[Matrix]) -> WeightChange:
        """They wait in a temporary file, which has no name and so cannot outlive the process."""
        bands = [band for matrix in dict.fromkeys(matrices) for band in cast(native.Matrix, matrix).bands]
        with ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            file.writelines(band.memory() for band in bands)
            file.flush()
            on_failure.pop_all()
        for band in bands:
            band.drop()

        def restore() -> None:
            file.seek(0)
            for band in bands:
                band.renew(self._device)
                file.readinto(band.memory())
            file.close()

        return restore

    def _band(self, values: HostMatrix) -> native.Band:
        if not isinstance(values, Quantized):
            return native.Band(self._device, _float_format(values), _raw(values), None, None)
        offsets = None if values.offsets is None else _raw(values.offsets)
        return native.Band(
            self._device, _quantized_format(values.scheme), _raw(values.codes), _raw(values.scales), offsets
        )

    def _low_rank(self, pair: LoraWeights, base: native.Band) -> native.LowRank:
        down, up = widen(pair.down), widen(pair.up) * np.float32(pair.scale)
        # Where the base rounds its activations anyway, the adapter takes the quicker arithmetic too.
        if self._bfloat16_dots and base.format in (native.Format.bfloat16, *map(_quantized_format, SCHEMES)):
            return native.LowRank(self._band(round_to_bfloat16(down)), self._band(round_to_bfloat16(up)))
        # Brought to one size, neither factor overflows float16 or fades in it.
        shift = (np.frexp(np.abs(up).max())[1] - np.frexp(np.abs(down).max())[1]) // 2
        down, up = np.ldexp(down, shift), np.ldexp(up, -shift)
        return native.LowRank(self._band(down.astype(np.float16)), self._band(up.astype(np.float16)))


def _expert(expert: Expert) -> native.Expert:
    up_bias, down_bias = cast(native.Vector | None, expert.up_bias), cast(native.Vector | None, expert.down_bias)
    return native.Expert(cast(native.Matrix, expert.up), cast(native.Matrix, expert.down), up_bias, down_bias)


def _raw(values: HostArray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).view(np.uint8)


def _float_format(values: HostArray) -> native.Format:
    if values.dtype.name not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"a matrix must be bfloat16, float16 or float32, not {values.dtype.name}")
    return native.Format[values.dtype.name]


def _quantized_format(scheme: Scheme) -> native.Format:
    if scheme in _FLOAT_CODES:
        return _FLOAT_CODES[scheme]
    return native.Format[f"int{scheme.bits}{'_offset' if scheme.offsets else ''}{'_fine' if scheme.fine else ''}"]
