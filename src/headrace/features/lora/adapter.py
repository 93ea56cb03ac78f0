"""Matches an adapter's tensors with the base model's linear modules."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Final

import numpy as np

from headrace.backends.dtypes import FLOAT32, widen
from headrace.backends.ops import HostArray, LoraWeights
from headrace.features.lora.config import AdapterError
from headrace.features.lora.files import open_adapter
from headrace.models.architecture import Architecture
from headrace.models.weights.mapping import row_index
from headrace.models.weights.parameters import MatrixParameter, Parameter

_WRAPPER: Final = "base_model.model."  # the prefix that peft adds to a module's name
# The parts to remove from a tensor name that comes straight from a model's `state_dict()`: the `_orig_mod.` that
# torch.compile adds, and the adapter's name, such as the `default.` in `lora_A.default.weight`.
_INFIX: Final = re.compile(r"_orig_mod\.|(?<=\.lora_[AB]\.)[^.]+\.(?=weight$)")
# The prefixes that module names have in a model with a head. They are ignored when names are matched, so that an
# adapter also fits the same model without a head, or nested differently.
_ROOTS: Final = (
    "model.language_model.",
    "model.text_model.",
    "language_model.model.",
    "model.",
    "backbone.",
    "transformer.encoder.",
    "bert.",
    "roberta.",
    "mpnet.",
)
_VOCABULARY: Final = (
    "embed_tokens",
    "lm_head",
    "word_embeddings",
    "tok_embeddings",
    "position_embeddings",
    "token_type_embeddings",
)
_CLASSIFIER: Final = ("pooler.dense", "classifier", "classifier.dense", "classifier.out_proj", "head.dense")
# Modules that cannot have an adapter. This pattern is used only to give a more exact error message.
_UNADAPTABLE: Final = re.compile(r"\.(experts|gate|router|kv_b_proj|vision_tower|vision_model|visual)\.")
_FLOAT32_MAX: Final = float(np.finfo(np.float32).max)


def linear_modules(params: Mapping[str, Parameter]) -> dict[str, MatrixParameter]:
    """Returns the modules that an adapter may target, keyed by their names without the root prefix."""
    modules = {
        _without_root(name).removesuffix(".weight"): each
        for name, each in params.items()
        if isinstance(each, MatrixParameter)
    }
    return {
        name: each
        for name, each in modules.items()
        if each.supports_lora and not name.endswith(_VOCABULARY + _CLASSIFIER)
    }


class Adapter:
    """A LoRA adapter on disk. The constructor checks names, ranks and shapes, and `read` checks the values.

    The constructor works out which `lora_A` and `lora_B` tensors the config calls for on this model, and requires the
    file to hold exactly those. Transformers may fuse modules that we keep apart. Such modules share one `lora_A`, and
    each takes its own rows of `lora_B`.
    """

    def __init__(self, path: str, params: Mapping[str, Parameter], architecture: Architecture, max_rank: int) -> None:
        self._path = path
        self._config, self._tensors = open_adapter(path)
        shapes = self._tensors.shapes()
        self._saved_names = _by_peft_name(path, shapes)
        saved = {name: shapes[saved_name] for name, saved_name in self._saved_names.items()}
        saved = {name: shape for name, shape in saved.items() if self._has_effect(name, saved, architecture)}
        # An embedding model does not load the pooler, so the pooler's tensors are ignored too.
        if not any(name.endswith("pooler.dense.weight") for name in params):
            saved = {name: shape for name, shape in saved.items() if "pooler.dense." not in name}
        # The prefix from `_ROOTS` that this adapter's module names have, or "" if they have none.
        self._root = next((root for root in _ROOTS for name in saved if name.startswith(_WRAPPER + root)), "")
        self._shapes: dict[str, tuple[int, int]] = {}
        self._hf_modules = {module: architecture.published_module(module) for module in linear_modules(params)}
        for module, (out_features, in_features) in self._base_shapes(params).items():
            if self._config.targets(self._root + module):
                rank = self._config.rank(self._root + module)
                if rank > max_rank:
                    raise AdapterError(f"{path}: {module} has rank {rank}, which is above --max-lora-rank {max_rank}")
                # `lora_A` is [rank, in_features], and `lora_B` is [out_features, rank].
                self._shapes |= zip(self._names(module), ((rank, in_features), (out_features, rank)), strict=True)
        self._check(saved)

    @property
    def nbytes(self) -> int:
        """An upper bound on the adapter's size in a backend."""
        return sum(map(math.prod, self._shapes.values())) * FLOAT32.itemsize

    def read(self, our_module: str) -> LoraWeights | None:
        """Returns the LoRA weights for one of our linear modules, or None if the adapter does not target it."""
        module, rows = self._hf_modules[our_module]
        lora_a_name, lora_b_name = self._names(module)
        if lora_a_name not in self._shapes:
            return None
        scale = self._config.scale(self._root + module)
        if not abs(scale) <= _FLOAT32_MAX:
            raise AdapterError(f"{self._path}: lora_alpha or alpha_pattern gives {module} the scale {scale}")
        lora_a, lora_b = self._values(lora_a_name), self._values(lora_b_name)
        return LoraWeights(lora_a, lora_b[row_index(rows, len(lora_b))], scale)

    def _has_effect(self, name: str, saved: Mapping[str, tuple[int, ...]], architecture: Architecture) -> bool:
        """Returns False for a tensor of a module that is not loaded, or of a vision module that was never trained.

        Targets such as "q_proj" also select a vision encoder's modules. Training on text leaves their `lora_B` at zero.
        """
        targets = architecture.parameters_in(name.removeprefix(_WRAPPER), saved[name])
        lora_b = name.replace(".lora_A.", ".lora_B.")
        is_vision = any(target.name.startswith(architecture.vision_prefixes) for target in targets)
        if is_vision and ".lora_B." in lora_b and lora_b in saved:
            return bool(widen(self._tensors.read(self._saved_names[lora_b], saved[lora_b])).any())
        return bool(targets)

    def _base_shapes(self, params: Mapping[str, Parameter]) -> dict[str, tuple[int, int]]:
        """Returns (out_features, in_features) for each module, as Transformers names and fuses it."""
        shapes: dict[str, tuple[int, int]] = {}
        for our_module, matrix in linear_modules(params).items():
            module, _ = self._hf_modules[our_module]
            shapes[module] = shapes.get(module, (0, 0))[0] + matrix.shape[0], matrix.shape[1]
        return shapes

    def _names(self, module: str) -> tuple[str, str]:
        return f"{_WRAPPER}{self._root}{module}.lora_A.weight", f"{_WRAPPER}{self._root}{module}.lora_B.weight"

    def _check(self, saved: Mapping[str, tuple[int, ...]]) -> None:
        """Raises `AdapterError` for the first saved tensor that is unexpected, missing or of the wrong shape."""
        if unexpected := saved.keys() - self._shapes.keys():
            name = min(self._saved_names[each] for each in unexpected)
            if name.endswith(tuple(f"{module}.weight" for module in _VOCABULARY)):
                raise AdapterError(
                    f"{self._path} holds a whole copy of {name}, which an adapter cannot replace; "
                    "if it was not trained, save again with save_embedding_layers=False"
                )
            if any(f".{module}." in f".{name}" for module in _VOCABULARY + _CLASSIFIER):
                raise AdapterError(f"{self._path} holds {name}, but adapting embeddings or a head is not supported")
            if unadaptable := _UNADAPTABLE.search(name):
                raise AdapterError(f"{self._path} holds {name}, but adapting {unadaptable[1]} is not supported")
            raise AdapterError(f"{self._path} holds {name}, which fits no module of this model in target_modules")
        if not self._shapes:
            raise AdapterError(f"{self._path}: target_modules selects none of this model's linear modules")
        for name, shape in self._shapes.items():
            if name not in saved:
                raise AdapterError(f"{self._path} has no tensor {name}, although target_modules selects that module")
            if saved[name] != shape:
                raise AdapterError(
                    f"{self._path}: {self._saved_names[name]} has shape {list(saved[name])}, but this model and the "
                    f"rank in adapter_config.json call for {list(shape)}; was it trained on another base model?"
                )

    def _values(self, name: str) -> HostArray:
        values = self._tensors.read(self._saved_names[name], self._shapes[name])
        if not np.isfinite(widen(values)).all():
            raise AdapterError(f"{self._path}: {self._saved_names[name]} holds values that are not finite")
        return values


def _by_peft_name(path: str, saved_names: Iterable[str]) -> dict[str, str]:
    """Maps the name that `PeftModel` gives each tensor to its saved name, which differs with some trainers."""
    found: dict[str, str] = {}
    for saved_name in saved_names:
        other = found.setdefault(_WRAPPER + _INFIX.sub("", saved_name).removeprefix(_WRAPPER), saved_name)
        if other != saved_name:
            raise AdapterError(f"{path} holds both {other} and {saved_name}; save each adapter in a folder of its own")
    return found


def _without_root(name: str) -> str:
    return next((name.removeprefix(root) for root in _ROOTS if name.startswith(root)), name)
