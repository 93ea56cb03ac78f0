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
from headrace.models.loading.parameters import Held, MatrixParameter

_WRAPPER: Final = "base_model.model."  # what peft puts before a module's name
# What a model's own `state_dict()` adds to a name: torch.compile's wrapper, and the adapter's name.
_INFIX: Final = re.compile(r"_orig_mod\.|(?<=\.lora_[AB]\.)[^.]+\.(?=weight$)")
# Before the modules of a model with a head. Its adapter fits one without, too, and one that is nested otherwise.
_ROOTS: Final = ("model.language_model.", "model.text_model.", "language_model.model.", "model.", "bert.")
_VOCABULARY: Final = ("embed_tokens", "lm_head", "word_embeddings", "position_embeddings", "token_type_embeddings")
_CLASSIFIER: Final = ("pooler.dense", "classifier")
_UNADAPTABLE: Final = re.compile(r"\.(experts|gate|router|kv_b_proj|vision_tower|vision_model|visual)\.")
_LARGEST: Final = float(np.finfo(np.float32).max)


def linear_modules(held: Mapping[str, Held]) -> dict[str, MatrixParameter]:
    """Those that an adapter may change, by their names below the root."""
    modules = {
        _bare(name).removesuffix(".weight"): each for name, each in held.items() if isinstance(each, MatrixParameter)
    }
    return {
        name: each for name, each in modules.items() if each.adaptable and not name.endswith(_VOCABULARY + _CLASSIFIER)
    }


class Adapter:
    """Names, ranks and shapes are checked at once, and values as they are read."""

    def __init__(self, path: str, held: Mapping[str, Held], architecture: Architecture, max_rank: int) -> None:
        self._path = path
        self._config, self._tensors = open_adapter(path)
        shapes = self._tensors.shapes()
        self._spellings = _by_pefts_names(path, shapes)
        saved = {name: shapes[spelling] for name, spelling in self._spellings.items()}
        # What the model passes over, such as a tower that it never runs, may be adapted at no cost.
        saved = {
            name: shape for name, shape in saved.items() if architecture.pieces(name.removeprefix(_WRAPPER), shape)
        }
        if not any(name.endswith("pooler.dense.weight") for name in held):  # an embedding never goes through it
            saved = {name: shape for name, shape in saved.items() if "pooler.dense." not in name}
        self._root = next((root for root in _ROOTS for name in saved if name.startswith(_WRAPPER + root)), "")
        self._shapes: dict[str, tuple[int, int]] = {}
        self._homes = {module: _home(module, architecture) for module in linear_modules(held)}
        for module, (outputs, inputs) in self._base_shapes(held).items():
            if self._config.targets(self._root + module):
                rank = self._config.rank(self._root + module)
                if rank > max_rank:
                    raise AdapterError(f"{path}: {module} has rank {rank}, which is above --max-lora-rank {max_rank}")
                self._shapes |= zip(self._names(module), ((rank, inputs), (outputs, rank)), strict=True)
        self._check(saved)

    @property
    def nbytes(self) -> int:
        """At most, in a backend."""
        return sum(map(math.prod, self._shapes.values())) * FLOAT32.itemsize

    def read(self, own: str) -> LoraWeights | None:
        module, rows = self._homes[own]
        down, up = self._names(module)
        if down not in self._shapes:
            return None
        scale = self._config.scale(self._root + module)
        if not abs(scale) <= _LARGEST:
            raise AdapterError(f"{self._path}: lora_alpha or alpha_pattern gives {module} the scale {scale}")
        return LoraWeights(self._values(down), self._values(up)[rows], scale)

    def _base_shapes(self, held: Mapping[str, Held]) -> dict[str, tuple[int, int]]:
        """Of the modules that transformers has."""
        shapes: dict[str, tuple[int, int]] = {}
        for own, matrix in linear_modules(held).items():
            module, _ = self._homes[own]
            shapes[module] = shapes.get(module, (0, 0))[0] + matrix.shape[0], matrix.shape[1]
        return shapes

    def _names(self, module: str) -> tuple[str, str]:
        return f"{_WRAPPER}{self._root}{module}.lora_A.weight", f"{_WRAPPER}{self._root}{module}.lora_B.weight"

    def _check(self, saved: Mapping[str, tuple[int, ...]]) -> None:
        for name in sorted(self._spellings[extra] for extra in saved.keys() - self._shapes.keys()):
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
                    f"{self._path}: {self._spellings[name]} has shape {list(saved[name])}, but this model and the rank "
                    f"in adapter_config.json call for {list(shape)}; was it trained on another base model?"
                )

    def _values(self, name: str) -> HostArray:
        values = self._tensors.read(self._spellings[name], self._shapes[name])
        if not np.isfinite(widen(values)).all():
            raise AdapterError(f"{self._path}: {self._spellings[name]} holds values that are not finite")
        return values


def _by_pefts_names(path: str, spellings: Iterable[str]) -> dict[str, str]:
    """Transformers and trainers that save tensors themselves spell them otherwise than `PeftModel` does."""
    found: dict[str, str] = {}
    for spelling in spellings:
        other = found.setdefault(_WRAPPER + _INFIX.sub("", spelling).removeprefix(_WRAPPER), spelling)
        if other != spelling:
            raise AdapterError(f"{path} holds both {other} and {spelling}; save each adapter in a folder of its own")
    return found


def _home(module: str, architecture: Architecture) -> tuple[str, slice]:
    """The module of transformers' that holds one of ours, and in which rows."""
    parent, _, last = module.rpartition(".")
    fused = ((f"{parent}.{home}", parts[last]) for home, parts in architecture.fused.items() if last in parts)
    home, rows = next(fused, (module, slice(None)))
    return architecture.published_name(home), rows


def _bare(name: str) -> str:
    return next((name.removeprefix(root) for root in _ROOTS if name.startswith(root)), name)
