"""A model's config, weights and tokenizer, whatever their format."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct

from headrace.core.config import ServerArgs
from headrace.models.config import ModelConfig, read_config
from headrace.models.dummy import DummyTensors
from headrace.models.source import Source, locate, tokenizer_folder
from headrace.models.tensors import Safetensors, Tensors, weight_files


class Checkpoint(Struct, frozen=True):
    format: str  # a value of --load-format, other than auto
    config: ModelConfig
    open_tensors: Callable[[], Tensors]  # may download them, so refuse what can be refused first


def open_checkpoint(args: ServerArgs) -> Checkpoint:
    dummy = args.load_format == "dummy"
    source = locate(args.model_path, args.revision, lambda at: ["config.json", *([] if dummy else weight_files(at))])
    config = read_config(source, args.json_model_override_args, args.is_embedding)
    if dummy:
        return Checkpoint("dummy", config, partial(DummyTensors, config.architecture, args.dtype))
    return Checkpoint("safetensors", config, partial(_safetensors, source))


def find_tokenizer(args: ServerArgs) -> Path:
    name = args.tokenizer_path or args.model_path
    return tokenizer_folder(name, args.revision if name == args.model_path else None)


def _safetensors(source: Source) -> Safetensors:
    source.fetch(weight_files(source.folder))
    return Safetensors(source.folder)
