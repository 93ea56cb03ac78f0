"""Type-checks a large body's long lists in slices. msgspec would hold the GIL for the whole of each list."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Final, TypeVar, cast

import msgspec
from msgspec import inspect
from msgspec.structs import FieldInfo, fields

from headrace.service.protocol.parsing import parse_decoded
from headrace.utils.cancellation import check_cancelled

T = TypeVar("T")

_SLICE_VALUES: Final = 1 << 14


def parse_in_slices(raw: object, schema: type[T]) -> T:
    """Like `parse_decoded`, but may return an instance of a subclass of `schema`, and modifies `raw`."""
    if isinstance(raw, dict) and issubclass(schema, msgspec.Struct):
        long = [field for field in fields(schema) if _is_long(raw.get(field.encode_name))]
        if checked := tuple(field.name for field in long if _convert_field(raw, field)):
            return cast(T, parse_decoded(raw, _without_type_checks(schema, checked)))
    return parse_decoded(raw, schema)


def _is_long(value: object) -> bool:
    """Whether `value` is a list that takes more than one slice."""
    if not isinstance(value, list):
        return False
    first_slice = next(_slices(value), value)
    return len(first_slice) < len(value)


def _convert_field(raw: dict[str, Any], field: FieldInfo) -> bool:
    """Converts one list in place, and returns whether it could.

    A list that is too long or has an invalid item is left as it is, so that `parse_decoded` reports the error.
    """
    if not _allows_length(inspect.type_info(field.type), len(raw[field.encode_name])):
        return False
    converted: list[object] = []
    for piece in _slices(raw[field.encode_name]):
        check_cancelled()
        try:
            items = msgspec.convert(piece, field.type)
        except msgspec.ValidationError:
            return False
        if type(items) is not list:
            return False
        converted += items
    raw[field.encode_name] = converted
    return True


def _allows_length(kind: inspect.Type, length: int) -> bool:
    """Whether the type allows a list this long. Checking the slices would not show that."""
    match kind:
        case inspect.UnionType(types=members):
            return any(_allows_length(member, length) for member in members)
        case inspect.Metadata(type=inner):
            return _allows_length(inner, length)
    return isinstance(kind, inspect.ListType) and (kind.max_length is None or length <= kind.max_length)


def _slices(items: list[Any]) -> Iterator[list[Any]]:
    """Splits a list by its number of values, counting those of inner lists, as in a batch of token ids."""
    for block_start in range(0, len(items), _SLICE_VALUES):
        block = items[block_start : block_start + _SLICE_VALUES]
        start = values = 0
        if list in set(map(type, block)):
            for end, item in enumerate(block, 1):
                values += len(item) if type(item) is list else 1
                if values >= _SLICE_VALUES:
                    yield block[start:end]
                    start, values = end, 0
        if start < len(block):
            yield block[start:]


@cache
def _without_type_checks(schema: type[msgspec.Struct], names: tuple[str, ...]) -> type[msgspec.Struct]:
    """Returns a subclass of `schema` in which the named fields accept any value."""
    chosen = [field for field in fields(schema) if field.name in names]
    untyped = [(field.name, Any, msgspec.field(name=field.encode_name)) for field in chosen]
    return msgspec.defstruct(schema.__name__, untyped, bases=(schema,), kw_only=True)
