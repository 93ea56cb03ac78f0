"""Packs weights for the native kernels, and updates the weights of a compiled model."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Final, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace import _native as native
from headrace.backends.codebooks import CODEBOOKS, magnitude_indexes
from headrace.backends.dtypes import round_to_bfloat16, widen
from headrace.backends.ops import (
    Expert,
    ExpertActivation,
    HostArray,
    HostMatrix,
    LoraWeights,
    Matrix,
    MoeRouting,
    MoeWeights,
    Vector,
    WeightChange,
)
from headrace.backends.quantized import (
    FP8,
    FP8_32,
    GGUF_MXFP4,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ3_S,
    IQ3_XXS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    Q2_K,
    Q3_K,
    SCHEMES,
    Quantized,
    Scheme,
)

_FLOAT_FORMATS: Final = {MXFP4: native.Format.mxfp4, FP8: native.Format.fp8, FP8_32: native.Format.fp8_by_32}
# The kernels take the size of a superblock at run time, so it is left out of these keys.
_SUPERBLOCK_FORMATS: Final = {
    replace(scheme, superblock=0): native_format
    for scheme, native_format in (
        (Q2_K, native.Format.q2_k),
        (Q3_K, native.Format.q3_k),
        (IQ4_XS, native.Format.iq4_xs),
        (IQ4_NL, native.Format.iq4_nl),
        (GGUF_MXFP4, native.Format.gguf_mxfp4),
        (NVFP4, native.Format.nvfp4),
        (IQ2_XXS, native.Format.iq2_xxs),
        (IQ2_XS, native.Format.iq2),
        (IQ2_S, native.Format.iq2),
        (IQ3_XXS, native.Format.iq3_xxs),
        (IQ3_S, native.Format.iq3_s),
    )
}


class CpuWeights:
    """The methods of the CPU backend's `Ops` that load and change weights. No forward pass calls them."""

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
        # The second argument of `native.Matrix` is `gated`, which the binding takes only by position.
        return Matrix(native.Matrix(list(map(self._pack, parts)), False))

    def gated_matrix(self, gate: HostMatrix, up: HostMatrix) -> Matrix:
        return Matrix(native.Matrix([self._pack(gate), self._pack(up)], True))

    def vector(self, values: HostArray) -> Vector:
        return Vector(native.Vector(np.array(values, np.float32)))

    def moe_weights(self, experts: Sequence[Expert], routing: MoeRouting, activation: ExpertActivation) -> MoeWeights:
        scoring, bias = native.MoeScoring[routing.scoring], cast(native.Vector | None, routing.bias)
        groups, scales = (routing.num_groups, routing.top_k_groups), cast(native.Vector | None, routing.expert_scales)
        native_routing = native.MoeRouting(
            routing.top_k, scoring, routing.renormalize, routing.scale, bias, *groups, scales
        )
        function = native.UngatedActivation.relu2 if activation == "relu2" else native.GatedActivation[activation]
        return MoeWeights(native.MoeWeights(list(map(_expert, experts)), native_routing, function))

    def prepare_matrix_update(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        """Packs `values`, and returns a callable that swaps them into the matrix.

        After the swap, the callable holds the old weights. They are freed when it is dropped, so the caller can choose
        which thread pays for that.
        """
        return partial(cast(native.Matrix, matrix).swap_part, part, self._pack(values))

    def prepare_vector_update(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange:
        return partial(cast(native.Vector, vector).assign, start, values.copy())

    def prepare_lora_update(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        packed = cast(native.Matrix, matrix)
        pairs = [
            self._pack_lora(pair, weight) if pair else None for pair, weight in zip(parts, packed.parts, strict=True)
        ]
        return partial(packed.set_adapter, slot, pairs)

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        packed = cast(native.Matrix, matrix)
        values = np.empty((min(rows, packed.parts[part].outputs), packed.inputs), np.float32)
        packed.parts[part].read_rows(values)
        return values

    def offload(self, matrices: Sequence[Matrix]) -> WeightChange:
        """Writes the weights to a temporary file, which has no name and so cannot outlive the process."""
        weights = [weight for matrix in dict.fromkeys(matrices) for weight in cast(native.Matrix, matrix).parts]
        with ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            file.writelines(weight.memory() for weight in weights)
            file.flush()
            on_failure.pop_all()
        for weight in weights:
            weight.free_memory()

        def restore() -> None:
            file.seek(0)
            for weight in weights:
                weight.allocate_memory(self._device)
                file.readinto(weight.memory())
            file.close()

        return restore

    def _pack(self, values: HostMatrix) -> native.PackedWeight:
        if not isinstance(values, Quantized):
            return native.PackedWeight(self._device, _float_format(values), _raw(values), None, None)
        offsets = None if values.offsets is None else _raw(values.offsets)
        native_format, codes, scales = _quantized_format(values.scheme), _raw(values.codes), _raw(values.scales)
        if values.factors is None:
            return native.PackedWeight(self._device, native_format, codes, scales, offsets)
        signs, factors = None if values.signs is None else _raw(values.signs), _raw(values.factors)
        codebook = _codebook(values.scheme.code) if values.scheme.code in CODEBOOKS else None
        return native.PackedWeight(
            self._device, native_format, values.shape[1], codes, signs, factors, scales, offsets, codebook
        )

    def _pack_lora(self, pair: LoraWeights, base: native.PackedWeight) -> native.LoraPair:
        lora_a, lora_b = widen(pair.down), widen(pair.up) * np.float32(pair.scale)
        # If the base weight rounds its activations anyway, the adapter uses the faster bfloat16 arithmetic too.
        rounding = (scheme for scheme in (*SCHEMES, *_SUPERBLOCK_FORMATS) if not scheme.a16)
        if self._bfloat16_dots and base.format in (native.Format.bfloat16, *map(_quantized_format, rounding)):
            return native.LoraPair(self._pack(round_to_bfloat16(lora_a)), self._pack(round_to_bfloat16(lora_b)))
        # Multiply lora_A and divide lora_B by one power of two. Their product is unchanged, and their magnitudes become
        # similar, so that neither overflows or underflows float16.
        shift = (np.frexp(np.abs(lora_b).max())[1] - np.frexp(np.abs(lora_a).max())[1]) // 2
        lora_a, lora_b = np.ldexp(lora_a, shift), np.ldexp(lora_b, -shift)
        return native.LoraPair(self._pack(lora_a.astype(np.float16)), self._pack(lora_b.astype(np.float16)))


def _expert(expert: Expert) -> native.Expert:
    up_bias, down_bias = cast(native.Vector | None, expert.up_bias), cast(native.Vector | None, expert.down_bias)
    return native.Expert(cast(native.Matrix, expert.up), cast(native.Matrix, expert.down), up_bias, down_bias)


@cache
def _codebook(name: str) -> native.Codebook:
    return native.Codebook(magnitude_indexes(name))


def _raw(values: HostArray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).view(np.uint8)


def _float_format(values: HostArray) -> native.Format:
    if values.dtype.name not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"a matrix must be bfloat16, float16 or float32, not {values.dtype.name}")
    return native.Format[values.dtype.name]


def _quantized_format(scheme: Scheme) -> native.Format:
    if scheme.factor != "none":
        return _SUPERBLOCK_FORMATS[replace(scheme, superblock=0)]
    if scheme in _FLOAT_FORMATS:
        return _FLOAT_FORMATS[scheme]
    return native.Format[f"int{scheme.bits}{'_offset' if scheme.offsets else ''}{'_a16' if scheme.a16 else ''}"]
