"""Reads a checkpoint's JSON files into typed values. Every failure is a one-line `LaunchError`."""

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
    """Like `read_object`, but a missing file reads as an empty object."""
    return read_object(path) if path.is_file() else {}


def convert(fields: dict[str, Any], kind: type[T], origin: object, nullable: Set[str] = frozenset()) -> T:
    """Validates `fields` as a `kind`. Errors name `origin`.

    A null counts as absent, because transformers writes null for "unset", except for the fields in `nullable`.
    """
    present = {name: value for name, value in fields.items() if value is not None or name in nullable}
    try:
        return msgspec.convert(present, kind, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(f"{origin}: {error}") from error


def unknown_keys(fields: dict[str, Any], kind: type[msgspec.Struct]) -> Iterator[str]:
    """Yields the keys that `convert` ignores, at any depth, as dotted paths such as `size.longest`."""
    declared = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    for name, value in fields.items():
        if name not in declared:
            yield name
        elif isinstance(value, dict) and isinstance(declared[name], msgspec.StructMeta):
            yield from (f"{name}.{key}" for key in unknown_keys(value, cast(type[msgspec.Struct], declared[name])))


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
