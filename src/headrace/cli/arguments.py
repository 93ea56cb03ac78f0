"""Parses the command line of `headrace serve`.

`argparse` does not fit: it must know how many values each flag takes, and most of SGLang's flags are known here only by
name.
"""

import re
from pathlib import Path
from typing import Any

from headrace.config.flags import resolve_name
from headrace.core.errors import LaunchError


def read_options(argv: list[str]) -> dict[str, Any]:
    """Returns the options by canonical name.

    The command line overrides the `--config` file, and the last repeat wins.
    """
    given = {name: _value(values) for name, values in _group_by_flag(argv).items()}
    if "config" not in given:
        return given
    path = given.pop("config")
    if not isinstance(path, str):
        raise LaunchError("--config needs the path of one YAML file.")

    from headrace.cli.config_file import read_config_file

    return read_config_file(Path(path)) | given


def _group_by_flag(argv: list[str]) -> dict[str, list[str]]:
    """Returns each flag with the arguments after it. Arguments before the first flag are the model path."""
    groups: dict[str, list[str]] = {}
    name = "model_path"
    for argument in argv:
        if argument.startswith("--"):
            spelling, equals, value = argument[2:].partition("=")
            name = spelling if spelling == "config" else resolve_name(spelling, prefixes=True)
            groups[name] = [value] if equals else []
        elif re.match(r"-[A-Za-z]", argument):
            raise LaunchError(f"Flags begin with two dashes. If {argument[:2]}... is a value, write --flag=value.")
        else:
            groups.setdefault(name, []).append(argument)
    return groups


def _value(values: list[str]) -> bool | str | list[str]:
    """Returns a flag's value: True if it has no arguments, its only argument, or else the list of them."""
    if not values:
        return True
    return values[0] if len(values) == 1 else values
