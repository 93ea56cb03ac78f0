"""Validates options from the command line, a YAML file or `Engine(...)`, and builds the settings from them."""

import difflib
import json
import logging
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec import inspect

from headrace.config import sglang_flags, sglang_variables
from headrace.config.model_args import ModelArgs
from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError

log = logging.getLogger(__name__)

HIDDEN: Final = "[hidden]"
ADMIN_KEY_VARIABLE: Final = "SGLANG_ADMIN_API_KEY"
TIMEOUT_VARIABLES: Final = {
    "waiting_timeout": "SGLANG_REQ_WAITING_TIMEOUT",
    "running_timeout": "SGLANG_REQ_RUNNING_TIMEOUT",
}
_MULTIPLES: Final = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_TEXT_TYPES: Final = (inspect.StrType, inspect.DictType)
# The order of the flags in `--help` and in the server's info replies. Each entry is a settings class and the name of a
# `--help` section. One section may have flags of both classes.
_SECTIONS: Final = (
    (ModelArgs, "Model"), (ModelArgs, "RL"), (ModelArgs, "LoRA"), (ModelArgs, "Speculative decoding"),
    (ModelArgs, "Diffusion"), (ServerArgs, "Server"), (ServerArgs, "Logs and traces"), (ServerArgs, "gRPC"),
    (ModelArgs, "API"), (ServerArgs, "Images"), (ModelArgs, "Images"), (ModelArgs, "Resources"), (ModelArgs, "HiCache"),
    (ModelArgs, "HiSparse"), (ModelArgs, "Parallel"), (ModelArgs, "Disaggregation"), (ModelArgs, "GPU"),
    (ModelArgs, "Scheduling"), (ModelArgs, "Overload"), (ServerArgs, "Overload"), (ModelArgs, "Priority"),
)  # fmt: skip


class Flag(msgspec.Struct, frozen=True):
    """One field of `ServerArgs` or `ModelArgs`."""

    name: str
    owner: type[ServerArgs | ModelArgs]
    group: str
    description: str
    aliases: tuple[str, ...]
    secret: bool
    from_file: bool  # whether the value may be the path of a YAML file
    default: Any  # the default value, or None if the flag has none
    annotation: Any
    kind: inspect.Type  # the annotation without its `| None`


@cache
def flags() -> Mapping[str, Flag]:
    """Returns every flag by name, in the order that users see."""
    described = [
        _describe(owner, field)
        for owner in (ServerArgs, ModelArgs)
        for field in msgspec.structs.fields(owner)
        if field.type is not ServerArgs
    ]
    return {flag.name: flag for flag in sorted(described, key=lambda flag: _SECTIONS.index((flag.owner, flag.group)))}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve_name(name: str, *, prefixes: bool = False) -> str:
    """Returns the canonical name of the flag `name`. With `prefixes`, a unique prefix is accepted too."""
    name = name.replace("-", "_")
    known = _spellings()
    if name in known:
        return known[name]
    matches = sorted(
        {canonical for spelling, canonical in known.items() if prefixes and name and spelling.startswith(name)}
    )
    if len(matches) == 1:
        return matches[0]
    if matches:
        more = f" and {len(matches) - 4} more" if len(matches) > 4 else ""
        raise LaunchError(
            f"{format_flag(name)} is ambiguous: it begins {', '.join(map(format_flag, matches[:4]))}{more}."
        )
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    advice = f"Did you mean {format_flag(close[0])}?" if close else "`headrace serve --help` lists the flags."
    raise LaunchError(f"Unknown flag {format_flag(name)!r}. {advice}")


def parse_launch_args(options: Mapping[str, Any]) -> ModelArgs:
    """Builds a model's settings, with its server's as `server`, from one flat mapping of typed or text values.

    None or blank text leaves a flag unset, except that a blank API key is an error. SGLang's other flags are accepted,
    ignored or refused as `sglang_flags.py` says. Some flags fall back to an environment variable.
    """
    values: dict[str, Any] = {}
    ignored = []
    for given_name, value in options.items():
        name = resolve_name(given_name)
        if flag := flags().get(name):
            if flag.secret and isinstance(value, str) and not value.strip():
                raise LaunchError(f"{format_flag(name)} is empty. Give a key, or leave the flag out.")
            if "none" in choices(flag) and value is not None and str(value).lower() in ("none", "null", "false"):
                # For this flag, "none" is a real choice that turns the feature off. Leaving the flag unset would select
                # its default, which may be on.
                values[flag.name] = "none"
            elif not _leaves_unset(flag, value):
                values |= _setting(flag, value)
        elif _is_off(value):
            continue
        elif name in sglang_flags.UNSUPPORTED:
            _require_neutral(name, value)
        elif name in sglang_flags.IGNORED:
            ignored.append(format_flag(name))
        elif name in sglang_flags.PARTLY_SUPPORTED:
            log.warning("Ignoring %s: %s", format_flag(name), sglang_flags.PARTLY_SUPPORTED[name])
    if "admin_api_key" not in values and (key := os.environ.get(ADMIN_KEY_VARIABLE)) is not None:
        if not key.strip():
            raise LaunchError(f"{ADMIN_KEY_VARIABLE} is empty. Give a key, or unset the variable.")
        values["admin_api_key"] = key
    for name, variable in TIMEOUT_VARIABLES.items():
        if name not in values:
            values[name] = _timeout_from(variable, flags()[name])
    sglang_variables.refuse_unsupported()
    if sglang_variables.is_on(sglang_variables.DETERMINISTIC):
        values.setdefault("enable_deterministic_inference", True)
    if "model_path" not in values:
        raise LaunchError("--model-path is required: a Hugging Face id or a folder.")
    if ignored:
        log.warning("Ignoring SGLang flags that have no effect here: %s", ", ".join(ignored))
    return build_args(**values)


def build_args(**values: Any) -> ModelArgs:
    """Sorts flat values, which it does not validate, into a model's settings and its server's."""
    server = {name: values.pop(name) for name in ServerArgs.__struct_fields__ if name in values}
    return ModelArgs(server=ServerArgs(**server), **values)


def public_args(args: ModelArgs) -> dict[str, Any]:
    """Returns every flag's value in one flat mapping with the secrets hidden, for a log or an info reply."""
    values = msgspec.structs.asdict(args) | msgspec.structs.asdict(args.server)
    return {name: HIDDEN if flag.secret and values[name] else values[name] for name, flag in flags().items()}


def public_command(argv: Iterable[str]) -> str:
    """Returns the launch command with its keys hidden, under whichever alias or prefix they were given."""
    secret_names = [
        spelling for spelling, canonical in _spellings().items() if canonical in flags() and flags()[canonical].secret
    ]
    words, hiding = [], False
    for word in argv:
        if word.startswith("--"):
            name, equals, _ = word[2:].partition("=")
            hiding = any(secret.startswith(name.replace("-", "_")) for secret in secret_names)
            words.append(f"--{name}={HIDDEN}" if hiding and equals else word)
        else:
            words.append(HIDDEN if hiding else word)
    return shlex.join(words)


def _describe(owner: type[ServerArgs | ModelArgs], field: msgspec.structs.FieldInfo) -> Flag:
    info = inspect.type_info(field.type)
    assert isinstance(info, inspect.Metadata) and info.extra and info.extra_json_schema, f"{field.name} is no flag"
    kind = info.type
    if isinstance(kind, inspect.UnionType):
        kind = next(member for member in kind.types if not isinstance(member, inspect.NoneType))
    return Flag(
        name=field.name,
        owner=owner,
        description=info.extra_json_schema["description"],
        default=None if field.default is msgspec.NODEFAULT else field.default,
        annotation=field.type,
        kind=kind,
        **info.extra,
    )


@cache
def _spellings() -> Mapping[str, str]:
    """Maps every accepted spelling of a flag, including aliases and SGLang's flags, to its canonical name."""
    sglang_names = (
        *sglang_flags.ALWAYS_ON,
        *sglang_flags.IGNORED,
        *sglang_flags.PARTLY_SUPPORTED,
        *sglang_flags.UNSUPPORTED,
    )
    own = {name.replace("-", "_"): flag.name for flag in flags().values() for name in (*flag.aliases, flag.name)}
    return {name: name for name in sglang_names} | sglang_flags.ALIASES | own


def _timeout_from(variable: str, flag: Flag) -> Any:
    """Reads a timeout from an environment variable. As in SGLang, zero or less means no timeout."""
    text = os.environ.get(variable, "").strip()
    try:
        return None if not text or float(text) <= 0 else _convert(flag, float(text))
    except (ValueError, LaunchError):
        raise LaunchError(f"{variable} cannot be {text!r}. Give a number of seconds, or unset it.") from None


def _is_off(value: Any) -> bool:
    return value is None or str(value).lower() in ("", "false", "none", "[]", "{}")


def _leaves_unset(flag: Flag, value: Any) -> bool:
    """Returns whether `value` means "unset".

    Launch scripts write that as "false", "none", "[]" and so on. Such words count only for a flag that is off by
    default, and never for a flag that takes free text or JSON, which reads them literally.
    """
    can_be_off = flag.default in (None, False, (), "auto", "null") and not isinstance(flag.kind, _TEXT_TYPES)
    return value is None or value == "" or (can_be_off and _is_off(value))


def _require_neutral(name: str, value: Any) -> None:
    """Refuses one of SGLang's unsupported flags, unless it has a value that changes nothing."""
    neutral = sglang_flags.UNSUPPORTED[name]
    if str(value) not in neutral:
        advice = f"Set it to {' or '.join(neutral)}, or leave it out." if neutral else "Leave it out."
        raise LaunchError(f"{format_flag(name)} asks for something that Headrace does not support. {advice}")


def _setting(flag: Flag, value: Any) -> dict[str, Any]:
    """Returns `{name: converted value}`.

    A bad value raises `LaunchError`, unless the flag is in `sglang_flags.LENIENT`. It is then ignored with a warning,
    and the result is empty.
    """
    try:
        return {flag.name: _convert(flag, value)}
    except LaunchError as error:
        if flag.name not in sglang_flags.LENIENT:
            raise
        log.warning("%s Ignoring it.", error)
        return {}


def _convert(flag: Flag, value: Any) -> Any:
    if value is True and not isinstance(flag.kind, inspect.BoolType):
        raise LaunchError(f"{format_flag(flag.name)} needs a value.")
    if flag.from_file and isinstance(value, str | os.PathLike) and not str(value).lstrip().startswith("{"):
        value = _read_yaml(flag, Path(value))
    try:
        return msgspec.convert(_coerce(flag.kind, value), flag.annotation, strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        shown = "that value" if flag.secret else repr(value)
        reason = f"Choose from {', '.join(choices(flag))}" if choices(flag) else str(error)
        if "auto" in choices(flag):
            reason += ". Or leave the flag out, and the server chooses for this model"
        raise LaunchError(f"{format_flag(flag.name)} cannot be {shown}. {reason}.") from None


def _read_yaml(flag: Flag, path: Path) -> Any:
    try:
        return msgspec.yaml.decode(path.read_bytes(), type=dict[str, Any] | None) or {}
    except OSError as error:
        raise LaunchError(f"{format_flag(flag.name)} {path}: {error.strerror}.") from None
    except msgspec.DecodeError:
        raise LaunchError(f"{format_flag(flag.name)} {path}: it must be YAML, with `name: value` lines.") from None


def choices(flag: Flag) -> list[str]:
    return [str(value) for value in flag.kind.values] if isinstance(flag.kind, inspect.LiteralType) else []


def _coerce(kind: inspect.Type, value: Any) -> Any:
    """Converts common notations that `msgspec` does not accept, such as `8Ki` or JSON in a string."""
    match kind, value:
        case inspect.StrType(), os.PathLike() | int() if not isinstance(value, bool):
            return str(value)
        case inspect.DictType(), str():
            return msgspec.json.decode(value)
        case inspect.VarTupleType(), str() | os.PathLike():
            return [str(value)]
        case inspect.VarTupleType(), dict():
            return [f"{name}={item}" for name, item in value.items()]
        case inspect.VarTupleType(), list() | tuple():
            return [json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in value]
        case inspect.LiteralType(values=values), str():
            return next((choice for choice in values if str(choice).lower() == value.lower()), value)
        case inspect.IntType(), str() if scaled := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)(k|M|G|Ki|Mi|Gi)", value):
            return round(float(scaled[1]) * _MULTIPLES[scaled[2]])
    return value
