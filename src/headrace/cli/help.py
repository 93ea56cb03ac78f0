"""Generates `headrace serve --help` from the fields of `ServerArgs` and `ModelArgs`."""

import textwrap
from typing import Final

from msgspec import inspect

from headrace.config.flags import Flag, choices, flags, format_flag

_COLUMN: Final = 36
_WIDTH: Final = 100
_PLACEHOLDERS: Final[dict[type, str]] = {
    inspect.BoolType: "",
    inspect.IntType: "N",
    inspect.FloatType: "X",
    inspect.DictType: "JSON",
    inspect.VarTupleType: "TEXT...",
}


def serve_help() -> str:
    lines = ["usage: headrace serve --model-path ID_OR_FOLDER [flags]", ""]
    lines.append(f"  {'--config FILE':{_COLUMN}}read flags from YAML; the command line wins")
    for group, members in flag_groups().items():
        lines += ["", f"{group}:"]
        for flag in members:
            lines += _entry(flag)
    lines += ["", "SGLang's other flags are accepted where they cannot change an answer. docs/flags.md lists them."]
    return "\n".join(lines)


def flag_groups() -> dict[str, list[Flag]]:
    groups: dict[str, list[Flag]] = {}
    for flag in flags().values():
        groups.setdefault(flag.group, []).append(flag)
    return groups


def _entry(flag: Flag) -> list[str]:
    default = f" ({flag_default(flag)})" if flag_default(flag) else ""
    indent = " " * (_COLUMN + 2)
    wrap = textwrap.TextWrapper(_WIDTH, subsequent_indent=indent, break_on_hyphens=False).wrap
    usage = f"  {flag_usage(flag) + ' ':{_COLUMN}}{flag.description}{default}"
    return wrap(usage) + wrap(indent + " | ".join(choices(flag)))


def flag_usage(flag: Flag) -> str:
    placeholder = "CHOICE" if choices(flag) else _PLACEHOLDERS.get(type(flag.kind), "TEXT")
    return f"{', '.join(map(format_flag, (flag.name, *flag.aliases)))} {placeholder}".rstrip()


def flag_default(flag: Flag) -> str:
    return "" if flag.default is None or flag.default is False or flag.default == () else str(flag.default)
