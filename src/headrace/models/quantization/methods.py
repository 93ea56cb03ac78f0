"""The supported values of `quant_method` in a checkpoint's `quantization_config`."""

from typing import Any, Final

from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import convert
from headrace.models.quantization.awq import AwqConfig
from headrace.models.quantization.base import QuantizationConfig, QuantizedWeight
from headrace.models.quantization.compressed_tensors import CompressedTensorsConfig
from headrace.models.quantization.fp8_mxfp4 import Fp8Config, Mxfp4Config
from headrace.models.quantization.gptq import GptqConfig
from headrace.models.weights.mapping import Shape
from headrace.models.weights.tensors import Safetensors

_METHODS: Final[dict[str, type[QuantizationConfig]]] = {
    "fp8": Fp8Config,
    "fbgemm_fp8": Fp8Config,
    "awq": AwqConfig,
    "gptq": GptqConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "mxfp4": Mxfp4Config,
}
# These tensors are scales for activations and the KV cache. They are skipped, because Headrace uses only a checkpoint's
# weight quantization.
_ACTIVATION_SCALES: Final = (
    "input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale",
    "q_scale", "k_scale", "v_scale", "kv_scale",
)  # fmt: skip


def read_quantization_config(config: dict[str, Any]) -> QuantizationConfig | None:
    if not config:
        return None
    method = str(config.get("quant_method")).lower()
    if method not in _METHODS:
        supported = ", ".join(_METHODS)
        raise LaunchError(f"quantization_config: quant_method {method!r:.80} is not supported (supported: {supported})")
    quantization = convert(config, _METHODS[method], f"this {method} quantization_config is not supported")
    quantization.check()
    return quantization


def find_quantized_weights(
    files: Safetensors, config: dict[str, Any]
) -> tuple[dict[str, QuantizedWeight], dict[str, Shape]]:
    """Returns the checkpoint's quantized weights by name, and the shape of every tensor that the model can load.

    In the shapes, each quantized weight appears as one matrix, in place of the codes, scales and zero points that store
    it.
    """
    quantization = read_quantization_config(config)
    if quantization is None:
        return {}, files.shapes()
    quantized = {weight.name: weight for weight in quantization.quantized_weights(files)}
    sources = {source for weight in quantized.values() for source in weight.sources}
    unquantized = {
        name: shape
        for name, shape in files.shapes().items()
        if name not in sources and name.rpartition(".")[2] not in _ACTIVATION_SCALES
    }
    return quantized, unquantized | {name: weight.shape for name, weight in quantized.items()}
