"""Reads `serve`'s command line.

`argparse` must be told how many values each flag takes, and most of SGLang's are known here by name alone.
"""

import re
from pathlib import Path
from typing import Any

from headrace.config.flags import resolve_name
from headrace.core.errors import LaunchError


def read_options(words: list[str]) -> dict[str, Any]:
    """Options by main name, from the `--config` file and then from the command line, where the last one wins."""
    given = {name: _value(values) for name, values in _group(words).items()}
    if "config" not in given:
        return given
    path = given.pop("config")
    if not isinstance(path, str):
        raise LaunchError("--config needs the path of one YAML file.")

    from headrace.cli.config_file import read_config_file

    return read_config_file(Path(path)) | given


def _group(words: list[str]) -> dict[str, list[str]]:
    """Each flag with the words after it. Words before the first flag name the model."""
    groups: dict[str, list[str]] = {}
    name = "model_path"
    for word in words:
        if word.startswith("--"):
            spelling, equals, value = word[2:].partition("=")
            name = spelling if spelling == "config" else resolve_name(spelling, prefixes=True)
            groups[name] = [value] if equals else []
        elif re.match(r"-[A-Za-z]", word):
            raise LaunchError(f"Flags begin with two dashes. If {word[:2]}... is a value, write --flag=value.")
        else:
            groups.setdefault(name, []).append(word)
    return groups


def _value(words: list[str]) -> bool | str | list[str]:
    return words[0] if len(words) == 1 else words or True
