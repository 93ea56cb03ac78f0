"""The supported values of `quant_method` in a checkpoint's `quantization_config`."""

from typing import Any, Final

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import convert
from headrace.models.quantization.awq import AwqConfig
from headrace.models.quantization.base import QuantizationConfig, QuantizedWeight
from headrace.models.quantization.compressed_tensors import CompressedTensorsConfig
from headrace.models.quantization.fp8_mxfp4 import Fp8Config, Mxfp4Config
from headrace.models.quantization.gptq import GptqConfig
from headrace.models.quantization.modelopt import ModelOptConfig
from headrace.models.weights.mapping import Shape
from headrace.models.weights.storage import LOAD_TIME_SCHEMES
from headrace.models.weights.tensors import Safetensors

_METHODS: Final[dict[str, type[QuantizationConfig]]] = {
    "fp8": Fp8Config,
    "fbgemm_fp8": Fp8Config,
    "awq": AwqConfig,
    "gptq": GptqConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "mxfp4": Mxfp4Config,
    "modelopt": ModelOptConfig,
}
# These tensors quantize activations and the KV cache. They are skipped, because Headrace uses only a checkpoint's
# weight quantization.
_ACTIVATION_SCALES: Final = (
    "input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "activation_scale", "output_scale",
    "q_scale", "k_scale", "v_scale", "kv_scale", "k_bias", "v_bias",
)  # fmt: skip


def read_quantization_config(config: dict[str, Any]) -> QuantizationConfig | None:
    if not config:
        return None
    # Only ModelOpt writes `quant_algo`, and some of its releases write no `quant_method`, or that of the source model.
    method = "modelopt" if "quant_algo" in config else str(config.get("quant_method")).lower()
    if method not in _METHODS:
        supported = ", ".join(_METHODS)
        raise LaunchError(f"quantization_config: quant_method {method!r:.80} is not supported (supported: {supported})")
    quantization = convert(config, _METHODS[method], f"this {method} quantization_config is not supported")
    quantization.check()
    return quantization


def check_quantization_flag(args: ModelArgs, config: dict[str, Any]) -> None:
    """Raises `LaunchError` if --quantization names a checkpoint format other than that of `config`."""
    if args.quantization is None or args.quantization in LOAD_TIME_SCHEMES:
        return
    quantization = read_quantization_config(config)
    if quantization is None or args.quantization not in quantization.flag_values:
        raise LaunchError(
            f"--quantization {args.quantization} needs a checkpoint that is already in that format, and "
            f"{args.model_path} is not; leave the flag out, or quantize while loading with int8 or int4"
        )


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
