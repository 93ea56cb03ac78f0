"""Reads `config.json` and `generation_config.json`, as both old and current transformers releases write them."""

import logging
from pathlib import Path
from typing import Annotated, Any, Final

from msgspec import Meta, Struct, structs

from headrace.core.errors import LaunchError
from headrace.core.info import EmbeddingInfo, ModelInfo
from headrace.formats.checkpoint_json import convert, read_object, read_optional, without_nulls
from headrace.models.architecture import Architecture
from headrace.models.pooling import read_embedding
from headrace.models.quantization.methods import read_quantization_config
from headrace.models.quantization.modelopt import MODELOPT_FILE, read_modelopt_file
from headrace.models.registry import find_family
from headrace.models.source import ModelSource
from headrace.models.vision.encoder import ImageProcessorFields
from headrace.models.weights.tensors import missing_file_error

logger = logging.getLogger(__name__)

# For these fields, null means "off" and not "use the family's default".
_NULLABLE_FIELDS: Final = frozenset({
    "sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "q_lora_rank", "norm_topk_prob",
    "rope_interleave",
})  # fmt: skip
# A multimodal config takes these fields from its top level, even if its `text_config` has them too.
_TOP_LEVEL_FIELDS: Final = (
    "architectures",
    "model_type",
    "quantization_config",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
# These keys are not fields of any family, but `_flatten_text_config` and `_resolve_aliases` translate them into fields.
_ALIASES: Final = ("text_config", "rope_parameters", "compression_config")


class _Identity(Struct):
    architectures: tuple[str, ...] = ()
    model_type: str = ""


class _SpecialTokens(Struct):
    eos_token_id: int | list[int] = []
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    suppress_tokens: list[int] = []

    @property
    def eos_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id


class _SamplingDefaults(Struct):
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


class ModelConfig(Struct, frozen=True):
    """Everything read from a checkpoint's config files: the `Architecture`, and the settings for serving it."""

    architecture: Architecture
    name: str  # the entry of `architectures`, such as "LlamaForCausalLM"
    special_tokens: tuple[_SpecialTokens, _SpecialTokens]  # those in config.json, then those in generation_config.json
    sampling_defaults: dict[str, float]
    embedding: EmbeddingInfo | None
    image_processor: ImageProcessorFields | None = None  # set if an mmproj file stands in for the processor's JSON

    def info(self, dtype: str, weight_bytes: int) -> ModelInfo:
        vocab_size = self.architecture.vocab_size
        main, generation = self.special_tokens
        return ModelInfo(
            model_type=self.architecture.model_type,
            architectures=(self.name,),
            vocab_size=vocab_size,
            eos_token_ids=tuple(sorted({eos for eos in main.eos_ids + generation.eos_ids if 0 <= eos < vocab_size})),
            bos_token_id=generation.bos_token_id if main.bos_token_id is None else main.bos_token_id,
            pad_token_id=generation.pad_token_id if main.pad_token_id is None else main.pad_token_id,
            sampling_defaults=self.sampling_defaults,
            dtype=dtype,
            weight_bytes=weight_bytes,
            embedding=self.embedding,
            diffusion=self.architecture.diffusion,
            suppressed_token_ids=tuple(token for token in generation.suppress_tokens if 0 <= token < vocab_size),
        )


class ConfigFiles(Struct, frozen=True):
    """The contents of both config files, and the paths that error messages cite for them."""

    config: dict[str, Any]
    config_path: Path
    generation: dict[str, Any]
    generation_path: Path


def read_config(
    source: ModelSource | Path, overrides: dict[str, Any], is_embedding: bool = False, context: int | None = None
) -> ModelConfig:
    source = source if isinstance(source, ModelSource) else ModelSource(str(source), source)
    folder = source.folder
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    if not path.is_file():
        raise missing_file_error(folder, path.name)
    fields = read_object(path)
    name, _ = _identify(_flatten_text_config(fields) | _flatten_text_config(overrides), _origin(path, overrides))
    if _is_generative(name, is_embedding):
        source.fetch_optional([generation_path.name])
    if not (_flatten_text_config(fields).get("quantization_config") or "quantization_config" in overrides):
        fields |= _modelopt_fields(folder)
    files = ConfigFiles(fields, path, read_optional(generation_path), generation_path)
    return make_config(source, files, overrides, is_embedding, context)


def make_config(
    source: ModelSource, files: ConfigFiles, overrides: dict[str, Any], is_embedding: bool, context: int | None
) -> ModelConfig:
    """Validates the config. A bidirectional model, or one without an LM head, is an embedding model in any case."""
    path, generation, generation_path = files.config_path, files.generation, files.generation_path
    origin = _origin(path, overrides)
    saved, overrides = _flatten_text_config(files.config), _flatten_text_config(overrides)
    name, family = _identify(saved | overrides, origin)
    fields = family.normalize_config(saved) | family.normalize_config(overrides)
    _warn_of_unknown_overrides(family.normalize_config(overrides).keys() - saved.keys(), family)
    architecture = structs.replace(
        convert(fields, family, origin, _NULLABLE_FIELDS), served_context=context, rank_groups=()
    )
    try:
        architecture.check()
    except LaunchError as error:
        raise LaunchError(f"{origin}: {error}") from None
    is_embedding = is_embedding or not architecture.causal
    embedding = None if _is_generative(name, is_embedding) else read_embedding(source, architecture, fields)
    return ModelConfig(
        structs.replace(architecture, pooling=embedding.pooling if embedding else None),
        name,
        (convert(fields, _SpecialTokens, origin), convert(generation, _SpecialTokens, generation_path)),
        without_nulls(structs.asdict(convert(generation, _SamplingDefaults, generation_path))),
        embedding,
    )


def _modelopt_fields(folder: Path) -> dict[str, Any]:
    """Returns the settings in ModelOpt's own file. They are checked here, so that an error names that file."""
    settings = read_modelopt_file(folder)
    try:
        return {"quantization_config": settings} if read_quantization_config(settings) else {}
    except LaunchError as error:
        raise LaunchError(f"{folder / MODELOPT_FILE}: {error}") from None


def _origin(path: Path, overrides: dict[str, Any]) -> Path | str:
    """Describes where the config came from, for error messages."""
    return f"{path} with --json-model-override-args" if overrides else path


def _identify(fields: dict[str, Any], origin: Path | str) -> tuple[str, type[Architecture]]:
    identity = convert(fields, _Identity, origin)
    return find_family(identity.architectures, identity.model_type)


def _is_generative(name: str, is_embedding: bool) -> bool:
    return not is_embedding and name.endswith(("ForCausalLM", "ForConditionalGeneration", "ModelLM", "ChatGLMModel"))


def _warn_of_unknown_overrides(added: set[str], family: type[Architecture]) -> None:
    """Warns about overrides that neither the file nor the family knows, which are most likely misspelt."""
    known = (name for kind in (family, _Identity, _SpecialTokens) for name in kind.__struct_encode_fields__)
    for name in sorted(added.difference(known, _ALIASES)):
        logger.warning("--json-model-override-args: %r has no effect on a %s model", name, family.model_type)


def _flatten_text_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Lifts the decoder's fields out of a multimodal config's `text_config`.

    Either level may set `tie_word_embeddings`, depending on the transformers release.
    """
    outer, text = _resolve_aliases(fields), fields.get("text_config")
    if not isinstance(text, dict):
        return outer
    kept = {name: outer[name] for name in _TOP_LEVEL_FIELDS if outer.get(name) is not None}
    kept |= {"tie_word_embeddings": True} if outer.get("tie_word_embeddings") else {}
    return outer | _resolve_aliases(text) | kept


def _resolve_aliases(fields: dict[str, Any]) -> dict[str, Any]:
    """Splits `rope_parameters` into `rope_scaling` and top-level fields, so that an override in either form wins."""
    fields = dict(fields)
    for key in ("rope_parameters", "rope_scaling"):
        rope = fields.get(key)
        if isinstance(rope, dict):
            fields |= without_nulls({name: rope.get(name) for name in ("rope_theta", "partial_rotary_factor")})
    if "compression_config" in fields:
        fields["quantization_config"] = fields.get("quantization_config") or fields["compression_config"]
    if "rope_parameters" in fields:
        fields["rope_scaling"] = fields.get("rope_scaling") or fields["rope_parameters"]
    return fields
