"""Reads an embedding model's pooling settings from its sentence-transformers files."""

import logging
from pathlib import PurePosixPath
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.info import EmbeddingInfo, Pooling
from headrace.formats.checkpoint_json import convert, read_json, read_object, read_optional
from headrace.models.architecture import Architecture
from headrace.models.families.text_encoder import TextEncoder
from headrace.models.source import ModelSource

logger = logging.getLogger(__name__)

_MODULES_FILE: Final = "modules.json"
_TOKENIZER_FILE: Final = "tokenizer_config.json"
_TRANSFORMER_FILE: Final = "sentence_bert_config.json"
_SETTINGS_FILE: Final = "config_sentence_transformers.json"

# The keys are the values of `pooling_mode`, and the names of the older boolean `pooling_mode_*` options.
_POOLINGS: Final[dict[str, Pooling]] = {
    **dict.fromkeys(("cls", "cls_token"), "first"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    "lasttoken": "last",
}
_HARMLESS_OPTIONS: Final = frozenset({"module_output_name", "unpad_inputs"})


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The module's class name. A class from another package keeps its full path, and so matches no known name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Modules(Struct):
    modules: list[_Module]


class _PoolingConfig(Struct):
    pooling_mode: str | list[str] = []


class _TransformerConfig(Struct):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] = {}


class _ModelSettings(Struct, frozen=True):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str = ""
    truncate_dim: int = 0
    activation_fn: str = ""


class _ClassifierConfig(Struct):
    sentence_transformers: _ModelSettings = _ModelSettings()
    sbert_ce_default_activation_function: str = ""


class _TokenizerConfig(Struct):
    model_max_length: Annotated[float, Meta(ge=1)] = float("inf")


def read_embedding(source: ModelSource, architecture: Architecture, config: dict[str, Any]) -> EmbeddingInfo:
    """Returns how the model pools and normalizes its output. `config` holds the fields of `config.json`."""
    source.fetch_optional([_MODULES_FILE, _TOKENIZER_FILE])
    modules, labels = _read_modules(source), architecture.labels
    if modules:
        source.fetch_optional([_TRANSFORMER_FILE], rare=[_SETTINGS_FILE])
    transformer, settings = _read_transformer_config(source), _read_settings(source)
    pooling, normalize = _read_pooling(source, architecture, modules)
    tokenizer = convert(read_optional(source.folder / _TOKENIZER_FILE), _TokenizerConfig, _TOKENIZER_FILE)
    max_tokens = min(transformer.max_seq_length or tokenizer.model_max_length, architecture.rope.context_length)
    logger.info("Pooling: %s%s", "a classifier" if labels else pooling, ", normalized" if normalize else "")
    return EmbeddingInfo(
        pooling=pooling,
        normalize=normalize,
        width=len(labels) or architecture.hidden_size,
        max_tokens=int(max_tokens),
        whole_prompts=pooling != "last" or not architecture.causal,
        lower_case=transformer.do_lower_case,
        token_types=architecture.token_types,
        labels=labels,
        sigmoid=len(labels) == 1 and _uses_sigmoid(settings, config),
    )


def _read_modules(source: ModelSource) -> list[_Module]:
    path = source.folder / _MODULES_FILE
    return convert({"modules": read_json(path)}, _Modules, path).modules if path.is_file() else []


def _read_pooling(source: ModelSource, architecture: Architecture, modules: list[_Module]) -> tuple[Pooling, bool]:
    """Returns the pooling mode, and whether its result is normalized."""
    pipeline = ["Transformer"] if architecture.labels else ["Transformer", "Pooling", "Normalize"]
    for index, module in enumerate(modules):
        is_expected = index < len(pipeline) and module.kind == pipeline[index]
        if not is_expected or (index == 0 and module.path):
            raise LaunchError(
                f"{_MODULES_FILE}: module {module.type!r} at {module.path!r} is not supported "
                f"(supported: {', then '.join(pipeline)})"
            )
    if architecture.labels:
        return architecture.label_pooling if isinstance(architecture, TextEncoder) else "last", False
    if not modules:
        # A GGUF file has no modules, but states its pooling mode.
        return architecture.pooling or ("last" if architecture.causal else "mean"), True
    if len(modules) == 1:
        raise LaunchError(f"{_MODULES_FILE} has no Pooling module, so the model gives no single vector for a text")
    return _read_pooling_mode(source, modules[1].path), len(modules) == len(pipeline)


def _read_pooling_mode(source: ModelSource, folder: str) -> Pooling:
    file = PurePosixPath(folder, "config.json")
    if file.is_absolute() or ".." in file.parts:
        raise LaunchError(f"{_MODULES_FILE} names {folder!r}, which is outside its folder")
    source.fetch([str(file)])
    fields = read_object(source.folder / file)
    pooling_mode = convert(fields, _PoolingConfig, file).pooling_mode
    switches = [name.removeprefix("pooling_mode_") for name, on in fields.items() if "pooling_mode_" in name and on]
    mode = pooling_mode if isinstance(pooling_mode, str) else " with ".join(pooling_mode or switches or ["mean"])
    if mode not in _POOLINGS:
        raise LaunchError(f"{file}: pooling mode {mode!r} is not supported (supported: cls, mean, lasttoken)")
    return _POOLINGS[mode]


def _read_transformer_config(source: ModelSource) -> _TransformerConfig:
    fields = read_optional(source.folder / _TRANSFORMER_FILE)
    config = convert(fields, _TransformerConfig, _TRANSFORMER_FILE)
    known = _HARMLESS_OPTIONS.union(_TransformerConfig.__struct_fields__)
    unsupported = [name for name, value in fields.items() if value and name not in known]
    unsupported += [f"modality_config {name!r}" for name in config.modality_config if name != "text"]
    if config.transformer_task not in ("feature-extraction", "sequence-classification"):
        unsupported.append(f"transformer_task {config.transformer_task!r}")
    if unsupported:
        raise LaunchError(f"{_TRANSFORMER_FILE}: {unsupported[0]} is not supported")
    return config


def _read_settings(source: ModelSource) -> _ModelSettings:
    settings = convert(read_optional(source.folder / _SETTINGS_FILE), _ModelSettings, _SETTINGS_FILE)
    if settings.prompts.get(settings.default_prompt_name):
        raise LaunchError(
            f"{_SETTINGS_FILE}: default_prompt_name is not supported; unset it, and start each text with it"
        )
    if settings.truncate_dim:
        raise LaunchError(f"{_SETTINGS_FILE}: truncate_dim is not supported; unset it, and send `dimensions`")
    return settings


def _uses_sigmoid(settings: _ModelSettings, config: dict[str, Any]) -> bool:
    """Returns whether a cross-encoder applies a sigmoid to its score.

    Depending on its release, sentence-transformers saves this setting in one of three places. The newest wins.
    """
    older = convert(config, _ClassifierConfig, "config.json")
    candidates = (settings.activation_fn, older.sentence_transformers.activation_fn)
    name = next(filter(None, candidates), older.sbert_ce_default_activation_function) or "Sigmoid"
    kind = name.rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise LaunchError(f"the cross-encoder's activation {name!r} is not supported (supported: Sigmoid, Identity)")
    return kind == "Sigmoid"
