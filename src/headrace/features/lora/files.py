"""Finds an adapter's two files, in a folder or on the hub."""

import os
from pathlib import Path
from typing import Final

from headrace.features.lora.config import AdapterConfig, AdapterError, read_adapter_config
from headrace.models.source import ModelSource, locate
from headrace.models.weights.tensors import Safetensors

_CONFIG: Final = "adapter_config.json"
_WEIGHTS: Final = "adapter_model.safetensors"


def open_adapter(name: str) -> tuple[AdapterConfig, Safetensors]:
    """Opens an adapter's config and weights. The config is validated before the weights are downloaded."""
    if os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113 (pathlib raises on an unusable name)
        raise AdapterError(f"{name} is a file; give the folder that holds {_CONFIG} and {_WEIGHTS}")
    source = locate(name, None, lambda _: [_CONFIG, _WEIGHTS])
    config = read_adapter_config(_fetch(source, _CONFIG, _missing_config_advice(source.folder)))
    _fetch(source, _WEIGHTS, "an adapter_model.bin is never read, so save it again with safe_serialization=True")
    return config, Safetensors(source.folder, [_WEIGHTS])


def _missing_config_advice(folder: Path) -> str:
    """Returns the advice for an error about a folder that has no adapter config.

    Named adapters and a trainer's checkpoints are saved in subfolders, so any subfolder with a config is suggested.
    """
    inner = sorted(path.parent.name for path in folder.glob(f"*/{_CONFIG}"))
    if inner:
        return f"give one of the folders inside it, such as {', '.join(inner[:3])}"
    return "it is not a folder that peft's save_pretrained() wrote"


def _fetch(source: ModelSource, file: str, advice: str) -> Path:
    source.fetch([file])
    if not (source.folder / file).is_file():
        raise AdapterError(f"{source.name} has no {file}: {advice}")
    return source.folder / file
