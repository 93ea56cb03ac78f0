"""A checkpoint's JSON files, read into typed values or refused in one line."""

import json
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from headrace.core.errors import LaunchError

T = TypeVar("T")


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"{path} is not valid JSON: {error}") from error


def read_object(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document, dict):
        raise LaunchError(f"{path} does not hold a JSON object")
    return document


def read_optional(path: Path) -> dict[str, Any]:
    return read_object(path) if path.is_file() else {}


def convert(fields: dict[str, Any], kind: type[T], origin: object, meant: Set[str] = frozenset()) -> T:
    """Check `fields` against `kind`. A null counts as absent, since transformers writes one for "unset", but for
    the fields in `meant`."""
    given = {name: value for name, value in fields.items() if value is not None or name in meant}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(f"{origin}: {error}") from error


def unknown_keys(fields: dict[str, Any], kind: type[msgspec.Struct]) -> Iterator[str]:
    """Those that `convert` passes over, at any depth, as in `size.longest`."""
    declared = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    for name, value in fields.items():
        if name not in declared:
            yield name
        elif isinstance(value, dict) and isinstance(declared[name], msgspec.StructMeta):
            yield from (f"{name}.{key}" for key in unknown_keys(value, cast(type[msgspec.Struct], declared[name])))


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
