"""Validates the arguments of `Engine`'s methods in the same way as the bodies of the HTTP routes."""

import os
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.parsing import parse, unimplemented_fields

S = TypeVar("S", bound=Struct)


def arguments(method: str, schema: type[S], /, **fields: Any) -> S:
    """Returns the keyword arguments of the `Engine` method named `method`, validated as `schema`."""
    for name in fields:
        if name not in schema.__struct_fields__ and name not in unimplemented_fields(schema):
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
    return parse({name: _as_json(name, value) for name, value in fields.items()}, schema)


def _as_json(name: str, value: object) -> object:
    """Copies `value` into the form that it would have in a JSON body.

    Arrays and tuples become lists, and dict keys and paths become strings.
    """
    try:
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=_plain)
    except (AttributeError, TypeError, RecursionError):
        raise InvalidRequestError(f"`{name}` must be made of numbers, strings, lists and dicts.", name) from None
    return list(plain) if isinstance(plain, tuple) else plain


def _plain(value: Any) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()
