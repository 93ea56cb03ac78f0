"""FP8 with scales for each tensor, output or block, and gpt-oss's MXFP4 experts."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Literal

from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import FP8, FP8_32, MXFP4
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.models.loading.tensors import Safetensors
from headrace.models.quantization.matrix import Format, Packed, fp8, modules_with, mxfp4, read_grid


class Fp8(Format, frozen=True, kw_only=True):
    weight_block_size: tuple[Positive, Positive] = (128, 128)
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"

    def matrices(self, files: Safetensors) -> Iterator[Packed]:
        return fp8_matrices(files, self.weight_block_size)


def fp8_matrices(files: Safetensors, sizes: Collection[int]) -> Iterator[Packed]:
    def read(name: str, shape: tuple[int, int]) -> HostMatrix:
        # Despite its name, the inverse multiplies too.
        scales = f"{name}_scale_inv" if f"{name}_scale_inv" in files else f"{name}_scale"
        return fp8(name, files.read_raw(name, shape, "F8_E4M3"), *read_grid(files, scales, shape, sizes))

    for name in (f"{module}.weight" for module in modules_with(files, ".weight")):
        if files.dtype(name) == "F8_E4M3":
            outputs, inputs = files.shape(name, axes=2)
            size = (FP8_32 if inputs % FP8.block else FP8).bits_per_weight
            sources = [name + suffix for suffix in ("", "_scale", "_scale_inv", "_zero_point")]
            yield Packed(name, (outputs, inputs), size, partial(read, name, (outputs, inputs)), sources)


class Mxfp4(Format, frozen=True, kw_only=True):
    """A layer's experts are stacked, as `[experts, outputs, blocks, 16 bytes]`."""

    def matrices(self, files: Safetensors) -> Iterator[Packed]:
        for stack in modules_with(files, "_blocks"):
            sources = [f"{stack}_blocks", f"{stack}_scales"]
            experts, outputs, blocks, _ = files.shape(sources[0], axes=4)
            if files.shape(sources[1]) != (experts, outputs, blocks):
                raise LaunchError(f"{sources[1]} does not have one scale for each block of {sources[0]}")
            parent, _, module = stack.rpartition(".")
            for expert in range(experts):
                read = partial(_read_expert, files, stack, expert)
                name, shape = f"{parent}.{expert}.{module}.weight", (outputs, blocks * MXFP4.block)
                yield Packed(name, shape, MXFP4.bits_per_weight, read, sources)


def _read_expert(files: Safetensors, stack: str, expert: int) -> HostMatrix:
    shape = files.shape(f"{stack}_scales")
    pairs = files.read_raw(f"{stack}_blocks", (*shape, MXFP4.block // 2), "U8", index=expert)
    return mxfp4(stack, pairs.reshape(shape[1], -1), files.read_raw(f"{stack}_scales", shape, "U8", index=expert))
