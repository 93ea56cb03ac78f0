"""Matches a model's modules against the lists of names in a `quantization_config`, for estimates of memory."""

import re
from functools import lru_cache
from typing import Final

from headrace.core.errors import LaunchError

_EXPERT_INDEX: Final = re.compile(r"(?<=\.experts\.)\d+")


def checkpoint_names(module: str) -> list[str]:
    """Returns the names that a decoder's module may have in a checkpoint, since some nest or rename the decoder."""
    inner = module.removeprefix("model.")
    return [module, f"language_model.{module}", f"model.language_model.{inner}", f"backbone.{inner}"]


def matches(patterns: tuple[str, ...], module: str) -> bool:
    """Returns whether a pattern names the module or one that contains it.

    A pattern is a name in which `*` stands for any text, or a regular expression after `re:`. A layer's experts are all
    stored alike, so the first stands for the others.
    """
    return _matches(patterns, _EXPERT_INDEX.sub("0", module))


@lru_cache(maxsize=4096)
def _matches(patterns: tuple[str, ...], module: str) -> bool:
    return any(regex.match(name) for regex in _compile(patterns) for name in checkpoint_names(module))


@lru_cache(maxsize=16)
def _compile(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    globs = "|".join(re.escape(each).replace(r"\*", ".*") for each in patterns if not each.startswith("re:"))
    sources = [each.removeprefix("re:") for each in patterns if each.startswith("re:")]
    try:
        return [re.compile(source) for source in [rf"(.*\.)?({globs})(\.|$)", *sources]]
    except re.error as error:
        raise LaunchError(f"quantization_config: {error.pattern!r:.80} is not a regular expression") from error
