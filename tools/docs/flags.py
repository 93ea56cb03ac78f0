"""Generates `docs/flags.md` from the fields of `ServerArgs` and `ModelArgs`."""

from collections.abc import Iterable
from typing import Final

from headrace.cli.help import flag_default, flag_groups, flag_usage
from headrace.config import sglang_flags
from headrace.config.flags import ADMIN_KEY_VARIABLE, TIMEOUT_VARIABLES, Flag, choices, flags, format_flag

_INTRODUCTION: Final = f"""\
# Launch flags

<!-- `make docs` writes this page from server_args.py, model_args.py and sglang_flags.py in src/headrace/config/. -->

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


def flags_page() -> str:
    lines = [_INTRODUCTION]
    for group, members in flag_groups().items():
        lines += [f"## {group}", "", "| Flag | Default | Meaning |", "|---|---|---|", *map(_row, members), ""]
    return "\n".join([*lines, *_sglang_section(), ""])


def _row(flag: Flag) -> str:
    default = f"`{flag_default(flag)}`" if flag_default(flag) else ""
    choice_list = ": " + ", ".join(f"`{choice}`" for choice in choices(flag)) if choices(flag) else ""
    return f"| `{flag_usage(flag)}` | {default} | {flag.description}{choice_list} |"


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
