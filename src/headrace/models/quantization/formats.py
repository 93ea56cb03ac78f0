"""The supported values of `quantization_config`."""

from typing import Any, Final

from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import convert
from headrace.models.loading.tensors import Safetensors
from headrace.models.loading.weight_mapping import Shape
from headrace.models.quantization.awq import Awq
from headrace.models.quantization.compressed_tensors import CompressedTensors
from headrace.models.quantization.fp8_mxfp4 import Fp8, Mxfp4
from headrace.models.quantization.gptq import Gptq
from headrace.models.quantization.matrix import Format, Packed

_FORMATS: Final[dict[str, type[Format]]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
}
# For rounding activations, keys and values, which are not rounded to the checkpoint's formats here.
_ACTIVATION_SCALES: Final = (
    "input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale",
    "q_scale", "k_scale", "v_scale", "kv_scale",
)  # fmt: skip


def read_format(config: dict[str, Any]) -> Format | None:
    if not config:
        return None
    method = str(config.get("quant_method")).lower()
    if method not in _FORMATS:
        supported = ", ".join(_FORMATS)
        raise LaunchError(f"quantization_config: quant_method {method!r:.80} is not supported (supported: {supported})")
    found = convert(config, _FORMATS[method], f"this {method} quantization_config is not supported")
    found.check()
    return found


def packed_matrices(files: Safetensors, config: dict[str, Any]) -> tuple[dict[str, Packed], dict[str, Shape]]:
    """The quantised matrices, and the shapes of all tensors once those stand in for their sources."""
    found = read_format(config)
    if found is None:
        return {}, files.shapes()
    packed = {matrix.name: matrix for matrix in found.matrices(files)}
    sources = {source for matrix in packed.values() for source in matrix.sources}
    plain = {
        name: shape
        for name, shape in files.shapes().items()
        if name not in sources and name.rpartition(".")[2] not in _ACTIVATION_SCALES
    }
    return packed, plain | {name: matrix.shape for name, matrix in packed.items()}
