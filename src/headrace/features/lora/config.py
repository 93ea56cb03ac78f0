"""An `adapter_config.json`: the modules that it targets, and each one's rank and scale, by peft's rules."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Final, TypeVar

from msgspec import Struct

from headrace.config.field_types import Positive
from headrace.core.errors import HeadraceError
from headrace.features.lora.patterns import Pattern
from headrace.formats.checkpoint_json import convert, read_object, without_nulls

T = TypeVar("T")

# These options only describe the adapter or its training, or matter only with an option that is refused.
_IGNORED: Final = frozenset(
    """
    astra_config auto_mapping base_model_name_or_path corda_config ensure_weight_tying eva_config fan_in_fan_out
    inference_mode loftq_config lora_dropout lora_ga_config megatron_config megatron_core peft_version
    qalora_group_size revision runtime_config task_type
    """.split()  # noqa: SIM905
)
# The values that are accepted for these options. The other values of `init_lora_weights` change the base weights. An
# option that is not listed here, in `_IGNORED` or in `AdapterConfig` must be switched off.
_SUPPORTED_VALUES: Final = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_MERGE: Final = "merge the adapter into its base model with peft's merge_and_unload(), and serve the result"
_LAYER: Final = re.compile(r"\.(\d+)\.")
_DEFAULT_TARGETS: Final = ("q_proj", "v_proj", "query", "value")


class AdapterError(HeadraceError):
    """An adapter cannot be loaded."""


class AdapterConfig(Struct, frozen=True, kw_only=True, dict=True):
    """The supported options, under peft's names. The methods take a module's full name in the Transformers model."""

    r: Positive = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Positive] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | tuple[str, ...] = _DEFAULT_TARGETS
    exclude_modules: str | tuple[str, ...] = ()
    layers_to_transform: int | tuple[int, ...] = ()
    layers_pattern: str | tuple[str, ...] = ()

    def targets(self, module: str) -> bool:
        if self._selects("exclude_modules", module):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules.lower() == "all-linear" or self._selects("target_modules", module)
        # If `target_modules` has the module's full name, `layers_to_transform` does not apply to it.
        return module in self.target_modules or (self._selects("target_modules", module) and self._in_layers(module))

    def rank(self, module: str) -> int:
        with _as_regex("rank_pattern"):
            return self._look_up(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        with _as_regex("alpha_pattern"):
            alpha = self._look_up(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def _selects(self, option: str, module: str) -> bool:
        """Whether the option matches the module. A string is a regex for the whole name, and a list holds suffixes."""
        selector = getattr(self, option)
        if isinstance(selector, str):
            with _as_regex(option):
                return len(module) in self._pattern(selector).ends(module, [0])
        return any(f".{module}".endswith(f".{end}") for end in selector)

    def _in_layers(self, module: str) -> bool:
        layers = self.layers_to_transform
        return layers == () or self._layer_of(module) in ((layers,) if isinstance(layers, int) else layers)

    def _layer_of(self, module: str) -> int | None:
        """Returns the layer index in a module's name, such as 3 for `model.layers.3.mlp`, or None if there is none.

        If `layers_pattern` is set, the index is the number that follows a match of that pattern.
        """
        if not self.layers_pattern:
            found = _LAYER.search(module, module.find(".") + 1)
            return int(found[1]) if found else None
        with _as_regex("layers_pattern"):
            for name in (self.layers_pattern,) if isinstance(self.layers_pattern, str) else self.layers_pattern:
                for start in _component_starts(module):
                    for end in sorted(self._pattern(name).ends(module, [start]), reverse=True):
                        if found := _LAYER.match(module, end):
                            return int(found[1])
        return None

    def _look_up(self, patterns: Mapping[str, T], module: str, default: T) -> T:
        """Returns the value of the first key that matches a suffix of the name, or `default`."""
        starts = _component_starts(module)
        values = (value for key, value in patterns.items() if len(module) in self._pattern(key).ends(module, starts))
        return next(values, default)

    @cached_property
    def _pattern(self) -> Callable[[str], Pattern]:
        """Returns a caching `Pattern` constructor, because every regex is matched against every module."""
        return cache(Pattern)


def read_adapter_config(path: Path) -> AdapterConfig:
    fields = without_nulls(read_object(path))
    # Check `peft_type` first, because a wrong type explains any other unknown option.
    for option, value in ({"peft_type": fields.get("peft_type")} | fields).items():
        if not _is_supported(option, value):
            raise AdapterError(f"{path}: {option}={value!r:.80} is not supported; {_advice(option)}")
    return convert(fields, AdapterConfig, path)


def _is_supported(option: str, value: Any) -> bool:
    if option in _SUPPORTED_VALUES:
        return value in _SUPPORTED_VALUES[option]
    # In peft, `{}` turns a LoRA variant on with its default settings, so it does not count as off. The exception is
    # `trainable_token_indices`, where `{}` lists no tokens.
    is_off = not value and (value != {} or option == "trainable_token_indices")
    return is_off or option in _IGNORED or option in AdapterConfig.__struct_fields__


def _advice(option: str) -> str:
    if option == "init_lora_weights":
        return f"it changes the base weights, so save it with path_initial_model_for_weight_conversion, or {_MERGE}"
    return "only 'LORA' is" if option == "peft_type" else _MERGE


def _component_starts(module: str) -> list[int]:
    """Returns the offset at which each dot-separated component of the name starts."""
    return [0, *(at + 1 for at, letter in enumerate(module) if letter == ".")]


@contextmanager
def _as_regex(option: str) -> Iterator[None]:
    """Turns an error from compiling or matching the regex of `option` into an `AdapterError`."""
    try:
        yield
    except (re.error, OverflowError, RecursionError) as error:
        raise AdapterError(f"{option} in adapter_config.json is not a usable regex: {error}") from error
