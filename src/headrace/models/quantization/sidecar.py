"""Reads the settings that some libraries keep in a separate file, instead of in `quantization_config`."""

from pathlib import Path
from typing import Any, Final

from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import read_object, read_optional
from headrace.models.quantization.base import modules_with
from headrace.models.quantization.modelopt import MODELOPT_FILE, read_modelopt_file
from headrace.models.source import ModelSource
from headrace.models.weights.tensors import Safetensors

GPTQ_FILE: Final = "quantize_config.json"
_AWQ_FILE: Final = "quant_config.json"
_OLDER_NAMES: Final = {"w_bit": "bits", "q_group_size": "group_size"}


def read_sidecar(source: ModelSource, files: Safetensors) -> dict[str, Any]:
    """Returns the `quantization_config` of a checkpoint whose config has none. It is empty for float weights."""
    if any(modules_with(files, ".qweight")):
        if settings := find_gptq_or_awq(source):
            return settings
        raise LaunchError(
            f"{source.folder} holds quantized weights, but no quantization_config, {GPTQ_FILE} or {_AWQ_FILE} says how"
        )
    # ModelOpt's file is read with the config if it is at hand, but another program may have cached a model without it.
    if any(modules_with(files, ".weight_scale")):
        source.fetch_optional(rare=[MODELOPT_FILE])
        return read_modelopt_file(source.folder)
    return {}


def find_gptq_or_awq(source: ModelSource) -> dict[str, Any]:
    """Returns GPTQ's or AWQ's settings file as a `quantization_config`, which is empty if there is no such file.

    Older files name no method, and AWQ's settings may be in either file.
    """
    source.fetch_optional(rare=[GPTQ_FILE, _AWQ_FILE])
    for file in (GPTQ_FILE, _AWQ_FILE):
        if (source.folder / file).is_file():
            fields = {_OLDER_NAMES.get(name, name): value for name, value in read_object(source.folder / file).items()}
            implied = "awq" if file == _AWQ_FILE or "zero_point" in fields else "gptq"
            return fields | {"quant_method": fields.get("quant_method") or implied}
    return {}


def gptq_weight_file(folder: Path) -> str | None:
    """Returns the name of the weight file if AutoGPTQ wrote `folder`, and otherwise None."""
    if not (fields := read_optional(folder / GPTQ_FILE)):
        return None
    stem = fields.get("model_file_base_name") or f"gptq_model-{fields.get('bits')}bit-{fields.get('group_size')}g"
    return Path(f"{stem}.safetensors").name
