"""How a checkpoint turns a text into one vector, read from its sentence-transformers files."""

import logging
from pathlib import PurePosixPath
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.core.info import EmbeddingInfo, Pooling
from headrace.formats.checkpoint_json import convert, read_json, read_object, read_optional
from headrace.models.architecture import Architecture
from headrace.models.loading.source import ModelSource

logger = logging.getLogger(__name__)

_MODULES: Final = "modules.json"
_TOKENIZER: Final = "tokenizer_config.json"
_TRANSFORMER: Final = "sentence_bert_config.json"
_MODEL: Final = "config_sentence_transformers.json"

# By the current name, and by the older switch without its `pooling_mode_`.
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
        """A class from elsewhere keeps its whole name, whatever that ends with."""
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
    """`config` holds the fields of `config.json`."""
    source.fetch_optional([_MODULES, _TOKENIZER])
    modules, labels = _modules(source), architecture.labels
    if modules:
        source.fetch_optional([_TRANSFORMER], rare=[_MODEL])
    transformer, settings = _transformer(source), _settings(source)
    pooling, normalize = _pooling(source, architecture, modules)
    tokenizer = convert(read_optional(source.folder / _TOKENIZER), _TokenizerConfig, _TOKENIZER)
    longest = min(transformer.max_seq_length or tokenizer.model_max_length, architecture.rope.context_length)
    logger.info("Pooling: %s%s", "a classifier" if labels else pooling, ", normalised" if normalize else "")
    return EmbeddingInfo(
        pooling=pooling,
        normalize=normalize,
        width=len(labels) or architecture.hidden_size,
        max_tokens=int(longest),
        whole_prompts=pooling != "last" or not architecture.causal,
        lower_case=transformer.do_lower_case,
        token_types=architecture.token_types,
        labels=labels,
        sigmoid=len(labels) == 1 and _uses_sigmoid(settings, config),
    )


def _modules(source: ModelSource) -> list[_Module]:
    path = source.folder / _MODULES
    return convert({"modules": read_json(path)}, _Modules, path).modules if path.is_file() else []


def _pooling(source: ModelSource, architecture: Architecture, modules: list[_Module]) -> tuple[Pooling, bool]:
    """The mode, and whether its result is normalised."""
    pipeline = ["Transformer"] if architecture.labels else ["Transformer", "Pooling", "Normalize"]
    for index, module in enumerate(modules):
        if pipeline[index : index + 1] != [module.kind] or (index == 0 and module.path):
            raise LaunchError(
                f"{_MODULES}: module {module.type!r} at {module.path!r} is not supported "
                f"(supported: {', then '.join(pipeline)})"
            )
    if architecture.labels:
        return "first", False
    if not modules:
        return "last" if architecture.causal else "mean", True
    if len(modules) == 1:
        raise LaunchError(f"{_MODULES} has no Pooling module, so the model gives no single vector for a text")
    return _pooling_mode(source, modules[1].path), len(modules) == len(pipeline)


def _pooling_mode(source: ModelSource, folder: str) -> Pooling:
    file = PurePosixPath(folder, "config.json")
    if file.is_absolute() or ".." in file.parts:
        raise LaunchError(f"{_MODULES} names {folder!r}, which is outside its folder")
    source.fetch([str(file)])
    fields = read_object(source.folder / file)
    named = convert(fields, _PoolingConfig, file).pooling_mode
    switches = [name.removeprefix("pooling_mode_") for name, on in fields.items() if "pooling_mode_" in name and on]
    mode = named if isinstance(named, str) else " with ".join(named or switches or ["mean"])
    if mode not in _POOLINGS:
        raise LaunchError(f"{file}: pooling mode {mode!r} is not supported (supported: cls, mean, lasttoken)")
    return _POOLINGS[mode]


def _transformer(source: ModelSource) -> _TransformerConfig:
    fields = read_optional(source.folder / _TRANSFORMER)
    config = convert(fields, _TransformerConfig, _TRANSFORMER)
    known = _HARMLESS_OPTIONS.union(_TransformerConfig.__struct_fields__)
    refused = [name for name, value in fields.items() if value and name not in known]
    refused += [f"modality_config {name!r}" for name in config.modality_config if name != "text"]
    if config.transformer_task not in ("feature-extraction", "sequence-classification"):
        refused.append(f"transformer_task {config.transformer_task!r}")
    if refused:
        raise LaunchError(f"{_TRANSFORMER}: {refused[0]} is not supported")
    return config


def _settings(source: ModelSource) -> _ModelSettings:
    settings = convert(read_optional(source.folder / _MODEL), _ModelSettings, _MODEL)
    if settings.prompts.get(settings.default_prompt_name):
        raise LaunchError(f"{_MODEL}: default_prompt_name is not supported; unset it, and start each text with it")
    if settings.truncate_dim:
        raise LaunchError(f"{_MODEL}: truncate_dim is not supported; unset it, and send `dimensions`")
    return settings


def _uses_sigmoid(settings: _ModelSettings, config: dict[str, Any]) -> bool:
    """Each of three releases of sentence-transformers keeps the activation in a place of its own."""
    older = convert(config, _ClassifierConfig, "config.json")
    places = (settings.activation_fn, older.sentence_transformers.activation_fn)
    name = next(filter(None, places), older.sbert_ce_default_activation_function) or "Sigmoid"
    kind = name.rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise LaunchError(f"the cross-encoder's activation {name!r} is not supported (supported: Sigmoid, Identity)")
    return kind == "Sigmoid"
