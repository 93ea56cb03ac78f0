"""Generates `headrace serve --help` and `docs/flags.md` from the fields of `ServerArgs` and `ModelArgs`."""

import textwrap
from collections.abc import Iterable
from typing import Final

from msgspec import inspect

from headrace.config import sglang_flags
from headrace.config.flags import ADMIN_KEY_VARIABLE, TIMEOUT_VARIABLES, Flag, choices, flags, format_flag

_COLUMN: Final = 36
_WIDTH: Final = 100
_PLACEHOLDERS: Final[dict[type, str]] = {
    inspect.BoolType: "",
    inspect.IntType: "N",
    inspect.FloatType: "X",
    inspect.DictType: "JSON",
    inspect.VarTupleType: "TEXT...",
}

_INTRODUCTION: Final = f"""\
# Launch flags

<!-- `make docs` writes this page from src/headrace/config/server_args.py and sglang_flags.py. -->

```sh
headrace serve --model-path HuggingFaceTB/SmolLM2-360M-Instruct --port 8000
headrace serve --config server.yaml --port 8001    # the command line wins over the file
```

```yaml
model-path: HuggingFaceTB/SmolLM2-360M-Instruct    # dashes or underscores
context-length: 8Ki
disable-radix-cache: true
preferred-sampling-params: {{temperature: 0.7}}
```

- `headrace.Engine(...)` takes the same flags as keywords, in snake_case.
- On the command line and in YAML, a unique prefix stands for a flag: `--tp` is `--tp-size`.
- Whole numbers take the suffixes `k`, `M` and `G` (powers of 1,000), and `Ki`, `Mi` and `Gi` (powers of 1,024).
- `--admin-api-key` defaults to the variable `{ADMIN_KEY_VARIABLE}`. An empty key stops the launch.
- `--waiting-timeout` and `--running-timeout` default to `{"` and `".join(TIMEOUT_VARIABLES.values())}`.
- Where a table shows no default, the default behaviour is in parentheses.
"""


def serve_help() -> str:
    lines = ["usage: headrace serve --model-path ID_OR_FOLDER [flags]", ""]
    lines.append(f"  {'--config FILE':{_COLUMN}}read flags from YAML; the command line wins")
    for group, members in _groups().items():
        lines += ["", f"{group}:"]
        for flag in members:
            lines += _entry(flag)
    lines += ["", "SGLang's other flags are accepted where they cannot change an answer. docs/flags.md lists them."]
    return "\n".join(lines)


def flags_page() -> str:
    lines = [_INTRODUCTION]
    for group, members in _groups().items():
        lines += [f"## {group}", "", "| Flag | Default | Meaning |", "|---|---|---|", *map(_row, members), ""]
    return "\n".join([*lines, *_sglang_section()])


def _groups() -> dict[str, list[Flag]]:
    groups: dict[str, list[Flag]] = {}
    for flag in flags().values():
        groups.setdefault(flag.group, []).append(flag)
    return groups


def _entry(flag: Flag) -> list[str]:
    default = f" ({_default(flag)})" if _default(flag) else ""
    indent = " " * (_COLUMN + 2)
    wrap = textwrap.TextWrapper(_WIDTH, subsequent_indent=indent, break_on_hyphens=False).wrap
    usage = f"  {_usage(flag) + ' ':{_COLUMN}}{flag.description}{default}"
    return wrap(usage) + wrap(indent + " | ".join(choices(flag)))


def _usage(flag: Flag) -> str:
    placeholder = "CHOICE" if choices(flag) else _PLACEHOLDERS.get(type(flag.kind), "TEXT")
    return f"{', '.join(map(format_flag, (flag.name, *flag.aliases)))} {placeholder}".rstrip()


def _default(flag: Flag) -> str:
    return "" if flag.default is None or flag.default is False or flag.default == () else str(flag.default)


def _row(flag: Flag) -> str:
    default = f"`{_default(flag)}`" if _default(flag) else ""
    choice_list = ": " + ", ".join(f"`{choice}`" for choice in choices(flag)) if choices(flag) else ""
    return f"| `{_usage(flag)}` | {default} | {flag.description}{choice_list} |"


def _sglang_only(names: Iterable[str]) -> list[str]:
    own = {name.replace("-", "_") for flag in flags().values() for name in (flag.name, *flag.aliases)}
    return sorted(set(names) - own)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{format_flag(name)}`" for name in _sglang_only(names))


def _sglang_section() -> list[str]:
    unsupported, spellings = sglang_flags.UNSUPPORTED, sglang_flags.ALIASES
    neutral = [f"`{format_flag(name)} {value}`" for name in _sglang_only(unsupported) for value in unsupported[name]]
    renamed = [f"`{format_flag(name)}` is `{format_flag(spellings[name])}`" for name in _sglang_only(spellings)]
    paragraphs = [
        "## SGLang's other flags",
        "Any flag that this page does not list stops the launch, with an error that suggests the closest name.",
        "### Accepted",
        f"Headrace always behaves as these flags ask: {_listed(sglang_flags.ALWAYS_ON)}.",
        f"These values turn nothing on: {', '.join(neutral)}.",
        f"Other spellings: {'; '.join(renamed)}.",
        "### Ignored, with one warning",
        "These flags tune or trace SGLang's internals, or a feature that is off. A checkpoint's own code is never run.",
        f"{_listed(sglang_flags.IGNORED)}.",
        *(f"`{format_flag(name)}`: {note}" for name, note in sglang_flags.PARTLY_SUPPORTED.items()),
        "### Refused",
        "These flags would change behaviour, so they stop the launch unless they are off or have a value listed above.",
        f"{_listed(unsupported)}.",
    ]
    return ["\n\n".join(paragraphs)]
