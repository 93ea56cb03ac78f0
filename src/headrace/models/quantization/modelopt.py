"""The FP8 and NVFP4 checkpoints of NVIDIA's Model Optimizer (ModelOpt)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Final, Literal

from msgspec import Struct, field

from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import FP8, NVFP4, Scheme
from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import read_optional
from headrace.models.quantization.base import QuantizationConfig, QuantizedWeight, modules_with
from headrace.models.quantization.fp8_mxfp4 import fp8_weights
from headrace.models.quantization.module_patterns import checkpoint_names
from headrace.models.quantization.nvfp4 import read_global_scale, read_nvfp4
from headrace.models.weights.tensors import Safetensors

MODELOPT_FILE: Final = "hf_quant_config.json"

# The algorithms of each kind differ only in the shape of their scales, or in how they would quantize activations.
_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "fp8_pb_wo", "W8A16_FP8", "NVFP4", "W4A16_NVFP4"]


class _Layer(Struct, frozen=True):
    quant_algo: _Algorithm
    group_size: int | None = None


class ModelOptConfig(QuantizationConfig, frozen=True, kw_only=True):
    """ModelOpt's settings, from `quantization_config` or from hf_quant_config.json, which spell some fields apart."""

    quant_algo: _Algorithm | Literal["MIXED_PRECISION"] | None = None  # None if only the KV cache was quantized
    group_size: int | None = None
    # With mixed precision, this names every quantized module, or layer of experts.
    quantized_layers: dict[str, _Layer] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    exclude_modules: tuple[str, ...] = ()

    def check(self) -> None:
        layers = ((layer.quant_algo, layer.group_size) for layer in self.quantized_layers.values())
        for algorithm, group_size in ((self.quant_algo, self.group_size), *layers):
            if _scheme(algorithm) is NVFP4 and group_size not in (None, NVFP4.block):
                raise LaunchError(f"NVFP4 with a group_size of {group_size} is not supported, only {NVFP4.block}")

    @property
    def flag_values(self) -> set[str]:
        if self.quant_algo == "MIXED_PRECISION":
            return {"modelopt", "modelopt_mixed", "modelopt_fp4", "modelopt_fp8"}
        return {"modelopt", *(("modelopt_fp4",) if _scheme(self.quant_algo) is NVFP4 else ("modelopt_fp8", "fp8"))}

    def expected_bits(self, module: str) -> float | None:
        if self.quant_algo != "MIXED_PRECISION":
            return super().expected_bits(module)
        parent, experts, _ = module.partition(".experts.")
        names = checkpoint_names(module) + (checkpoint_names(f"{parent}.experts") if experts else [])
        layer = next((self.quantized_layers[name] for name in names if name in self.quantized_layers), None)
        scheme = _scheme(layer.quant_algo) if layer else None
        return scheme.bits_per_weight if scheme else None

    def linear_scheme(self, module: str) -> Scheme | None:
        return _scheme(self.quant_algo)

    @property
    def excluded_modules(self) -> tuple[str, ...]:
        return self.ignore or self.exclude_modules

    def quantized_weights(self, files: Safetensors) -> Iterator[QuantizedWeight]:
        if smoothed := next(modules_with(files, ".pre_quant_scale"), None):
            raise LaunchError(f"{smoothed} has a pre_quant_scale (AWQ or SmoothQuant), which is not supported")
        yield from fp8_weights(files, [FP8.block])
        for module in modules_with(files, ".weight_scale_2"):
            name = f"{module}.weight"
            out_features, row_bytes = files.shape(name, axes=2)
            sources = [name, f"{name}_scale", f"{name}_scale_2"]
            read = partial(_read_nvfp4, files, name)
            yield QuantizedWeight(name, (out_features, 2 * row_bytes), NVFP4.bits_per_weight, read, sources)


def read_modelopt_file(folder: Path) -> dict[str, Any]:
    """Returns hf_quant_config.json as a `quantization_config`, which is empty if there is no such file."""
    fields = read_optional(folder / MODELOPT_FILE)
    settings = fields.get("quantization", fields)
    if not isinstance(settings, dict):
        raise LaunchError(f"{folder / MODELOPT_FILE}: quantization is not an object")
    return settings | {"quant_method": "modelopt"} if settings else {}


def _scheme(algorithm: str | None) -> Scheme | None:
    if algorithm in (None, "MIXED_PRECISION"):
        return None
    return NVFP4 if "NVFP4" in str(algorithm) else FP8


def _read_nvfp4(files: Safetensors, name: str) -> HostMatrix:
    return read_nvfp4(files, name, f"{name}_scale", read_global_scale(files, f"{name}_scale_2"))
