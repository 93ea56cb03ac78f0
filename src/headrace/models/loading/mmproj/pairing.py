"""Pairs a GGUF model with its mmproj file."""

import logging
from pathlib import Path
from typing import Final

from msgspec import Struct

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import GgufHeader, read_header, unsupported
from headrace.models.loading.gguf.files import find_gguf, hub_source
from headrace.models.loading.gguf.lazy_tensors import LazyTensor
from headrace.models.loading.mmproj import gemma4, qwen, siglip
from headrace.models.loading.mmproj.files import mmproj_beside, mmproj_on_hub
from headrace.models.loading.mmproj.projector import Config, Projector
from headrace.models.vision.encoder import ImageProcessorFields

logger = logging.getLogger(__name__)

_PROJECTORS: Final[dict[str, type[Projector]]] = {
    "qwen2vl_merger": qwen.Qwen2Vl,
    "qwen2.5vl_merger": qwen.Qwen25Vl,
    "qwen3vl_merger": qwen.Qwen3Vl,
    "idefics3": siglip.Idefics3,
    "gemma3": siglip.Gemma3,
    "gemma4v": gemma4.Gemma4,
    "gemma4uv": gemma4.Gemma4Unified,
}


class Mmproj(Struct, frozen=True):
    """What an mmproj file adds to a text model. None of its weights have been read."""

    name: object  # the name of the model that the file was made from, if it says
    config: Config  # the whole model's `config.json`
    image_processor: ImageProcessorFields
    tensors: dict[str, LazyTensor]


def find_mmproj(args: ModelArgs, text: GgufHeader, text_config: Config) -> Mmproj | None:
    """Opens the file that --mmproj names, or else the best one that lies with the model and fits it.

    A file that was named must work. One that was only found may be another model's, so it is passed over with a
    warning, and without any the model serves text.
    """
    if args.language_model_only:
        return None
    if args.mmproj:
        return _open(_named_file(args, args.mmproj), text, text_config)
    if args.is_embedding or not any(_token_ids(projector, text) for projector in _PROJECTORS.values()):
        return None
    source = hub_source(args.model_path, text.path)
    try:
        paths = mmproj_on_hub(source, text.path) if source else mmproj_beside(text.path)
    except LaunchError as error:
        logger.warning("Serving only text, because no mmproj file could be fetched: %s", error)
        return None
    for path in paths:
        try:
            mmproj = _open(path, text, text_config)
        except LaunchError as error:
            logger.warning("Not using an mmproj file: %s", error)
            continue
        if source is None and mmproj.name != (name := text.fields.get("general.name")):
            advice = "if that is another model, add --mmproj or --language-model-only"
            logger.warning("Using %s for %.80r, though it was made from %.80r; %s", path, name, mmproj.name, advice)
        return mmproj
    return None


def mmproj_revision(args: ModelArgs, name: str) -> str | None:
    """Returns the revision of the mmproj file `name`. --revision applies only within the model's own repository."""
    return args.revision if name.split("/")[:2] == args.model_path.split("/")[:2] else None


def _named_file(args: ModelArgs, name: str) -> Path:
    path = find_gguf(name, mmproj_revision(args, name), preferred=None)
    if path is None:
        raise LaunchError(f"--mmproj: {name!r} is not a GGUF file, or one on the hub as OWNER/REPOSITORY/FILE.gguf")
    return path


def _token_ids(projector: type[Projector], text: GgufHeader) -> dict[str, int] | None:
    """Returns the ids of the projector's special tokens, or None if the text model is of another family.

    Only those tokens tell SmolVLM from any other Llama.
    """
    tokens = text.fields.get("tokenizer.ggml.tokens")
    if text.fields["general.architecture"] not in projector.architectures or not isinstance(tokens, list):
        return None
    ids = {}
    for field, spellings in projector.special_tokens.items():
        if (token := next((each for each in spellings if each in tokens), None)) is None:
            return None
        ids[field] = tokens.index(token)
    return ids


def _open(path: Path, text: GgufHeader, text_config: Config) -> Mmproj:
    header = read_header(path)
    fields = header.fields
    if not fields.get("clip.has_vision_encoder"):
        raise LaunchError(f"{path} is not an mmproj file with a vision encoder")
    kind = str(fields.get("clip.vision.projector_type", fields.get("clip.projector_type")))
    if kind not in _PROJECTORS:
        raise unsupported(path, f"clip.projector_type {kind!r:.80}", ", ".join(_PROJECTORS))
    width, hidden_size = fields.get("clip.vision.projection_dim"), text_config["hidden_size"]
    if not (token_ids := _token_ids(_PROJECTORS[kind], text)) or width != hidden_size:
        raise LaunchError(
            f"{path} is for another model: it is of type {kind} with {width!r:.80} outputs, "
            f"and {text.path.name} is a {text.fields['general.architecture']} model of width {hidden_size}"
        )
    projector = _PROJECTORS[kind](header, text)
    config = (text_config | projector.config | token_ids) | {
        "architectures": [projector.architectures[text.fields["general.architecture"]]],
        "language_model_only": False,
    }
    return Mmproj(
        fields.get("general.name"), config, ImageProcessorFields(projector.image_processor, path), projector.tensors
    )
