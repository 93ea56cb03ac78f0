"""Reads a YAML `--config` file."""

from pathlib import Path
from typing import Any, Final

import yaml

from headrace.config.flags import format_flag, resolve_name
from headrace.core.errors import LaunchError

# Values of these types are kept as text, and each flag parses its own. YAML would turn the version 1.10 into 1.1, and
# the API key 0123 into 83.
_KEPT_AS_TEXT: Final = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "timestamp"))


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        return _options(yaml.compose(path.read_bytes(), yaml.SafeLoader))
    except OSError as error:
        problem = f"{error.strerror}."
    except yaml.MarkedYAMLError as error:
        # The error's own text is not shown, because it quotes the line, which may hold an API key.
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        problem = f"{where} is not valid YAML: {error.problem}."
    except yaml.YAMLError:
        problem = "it is not UTF-8 text."
    except LaunchError as error:
        problem = str(error)
    raise LaunchError(f"--config {path}: {problem}")


def _options(document: yaml.Node | None) -> dict[str, Any]:
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise LaunchError("it must hold `flag: value` lines.")
    options: dict[str, Any] = {}
    for key, node in document.value:
        name = resolve_name(str(key.value).removeprefix("--"), prefixes=True)
        if name in options:
            raise LaunchError(f"line {key.start_mark.line + 1} sets {format_flag(name)} a second time.")
        as_text = node.tag in _KEPT_AS_TEXT or node.value == ""
        options[name] = node.value if as_text else yaml.constructor.SafeConstructor().construct_object(node, deep=True)
    return options
