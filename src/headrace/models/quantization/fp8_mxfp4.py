"""FP8 with per-tensor, per-channel or per-block scales, and gpt-oss's MXFP4 experts."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Literal

from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import FP8, FP8_32, MXFP4, Scheme
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.models.quantization.base import (
    QuantizationConfig,
    QuantizedWeight,
    fp8_matrix,
    modules_with,
    mxfp4_matrix,
    read_scales,
)
from headrace.models.quantization.fp8_stacks import stacked_fp8_experts
from headrace.models.weights.tensors import Safetensors


class Fp8Config(QuantizationConfig, frozen=True, kw_only=True):
    weight_block_size: tuple[Positive, Positive] = (128, 128)
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    ignored_layers: tuple[str, ...] = ()

    def linear_scheme(self, module: str) -> Scheme:
        return FP8_32 if self.weight_block_size[1] % FP8.block else FP8

    @property
    def excluded_modules(self) -> tuple[str, ...]:
        return self.modules_to_not_convert or self.ignored_layers

    @property
    def flag_values(self) -> set[str]:
        return {"fp8"}

    def quantized_weights(self, files: Safetensors) -> Iterator[QuantizedWeight]:
        yield from fp8_weights(files, self.weight_block_size)
        yield from stacked_fp8_experts(files, self.weight_block_size)


def fp8_weights(files: Safetensors, group_sizes: Collection[int]) -> Iterator[QuantizedWeight]:
    """Yields each FP8 matrix. One of a stack of experts, [experts, outputs, inputs], is named MODULE.EXPERT.weight."""

    def read(name: str, scales: str, shape: tuple[int, int], expert: int | None) -> HostMatrix:
        codes = files.read_raw(name, files.shape(name), "F8_E4M3", index=expert)
        return fp8_matrix(name, codes, *read_scales(files, scales, shape, group_sizes, expert))

    for module in modules_with(files, ".weight"):
        name = f"{module}.weight"
        if files.dtype(name) != "F8_E4M3":
            continue
        # Despite its name, `_scale_inv` multiplies the codes, as `_scale` does.
        scales = f"{name}_scale_inv" if f"{name}_scale_inv" in files else f"{name}_scale"
        *stack, out_features, in_features = files.shape(name, axes=3 if len(files.shape(name)) == 3 else 2)
        if stack and files.shape(scales)[:1] != (stack[0],):
            raise LaunchError(f"{scales} does not have scales for each of the {stack[0]} experts of {name}")
        shape, scheme = (out_features, in_features), FP8_32 if in_features % FP8.block else FP8
        sources = [name + suffix for suffix in ("", "_scale", "_scale_inv", "_zero_point")]
        for expert in range(stack[0]) if stack else [None]:
            matrix = name if expert is None else f"{module}.{expert}.weight"
            yield QuantizedWeight(
                matrix, shape, scheme.bits_per_weight, partial(read, name, scales, shape, expert), sources
            )


class Mxfp4Config(QuantizationConfig, frozen=True, kw_only=True):
    """A layer's experts are stacked as [experts, out_features, in_features / 32, 16 bytes]."""

    def linear_scheme(self, module: str) -> Scheme | None:
        return MXFP4 if ".experts." in module else None

    def quantized_weights(self, files: Safetensors) -> Iterator[QuantizedWeight]:
        for stack in modules_with(files, "_blocks"):
            sources = [f"{stack}_blocks", f"{stack}_scales"]
            experts, out_features, blocks, _ = files.shape(sources[0], axes=4)
            if files.shape(sources[1]) != (experts, out_features, blocks):
                raise LaunchError(f"{sources[1]} does not have one scale for each block of {sources[0]}")
            parent, _, module = stack.rpartition(".")
            for expert in range(experts):
                read = partial(_read_expert, files, stack, expert)
                name, shape = f"{parent}.{expert}.{module}.weight", (out_features, blocks * MXFP4.block)
                yield QuantizedWeight(name, shape, MXFP4.bits_per_weight, read, sources)


def _read_expert(files: Safetensors, stack: str, expert: int) -> HostMatrix:
    shape = files.shape(f"{stack}_scales")
    packed = files.read_raw(f"{stack}_blocks", (*shape, MXFP4.block // 2), "U8", index=expert)
    return mxfp4_matrix(
        stack, packed.reshape(shape[1], -1), files.read_raw(f"{stack}_scales", shape, "U8", index=expert)
    )
