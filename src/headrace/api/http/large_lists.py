"""Checks the types of a large body's long lists in slices, where msgspec would take each in one C call."""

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


def parse_in_slices(raw: object, shape: type[T]) -> T:
    """As `parse_decoded`. The result may be of a subclass of `shape`, and `raw` is used up."""
    if isinstance(raw, dict) and issubclass(shape, msgspec.Struct):
        long = [field for field in fields(shape) if _is_long(raw.get(field.encode_name))]
        if checked := tuple(field.name for field in long if _convert_field(raw, field)):
            return cast(T, parse_decoded(raw, _trusting(shape, checked)))
    return parse_decoded(raw, shape)


def _is_long(value: object) -> bool:
    return isinstance(value, list) and len(value) > len(next(_slices(value), value))


def _convert_field(raw: dict[str, Any], field: FieldInfo) -> bool:
    """A list that is too long or has a wrong item stays as it is, so that `parse_decoded` words the error."""
    if not _may_hold(inspect.type_info(field.type), len(raw[field.encode_name])):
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


def _may_hold(kind: inspect.Type, length: int) -> bool:
    """No slice would show that the whole list is over its limit."""
    match kind:
        case inspect.UnionType(types=members):
            return any(_may_hold(member, length) for member in members)
        case inspect.Metadata(type=inner):
            return _may_hold(inner, length)
    return isinstance(kind, inspect.ListType) and (kind.max_length is None or length <= kind.max_length)


def _slices(items: list[Any]) -> Iterator[list[Any]]:
    """The items of inner lists count too, as in a batch of token ids."""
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
def _trusting(shape: type[msgspec.Struct], names: tuple[str, ...]) -> type[msgspec.Struct]:
    """A subclass that takes these fields as they are."""
    chosen = [field for field in fields(shape) if field.name in names]
    untyped = [(field.name, Any, msgspec.field(name=field.encode_name)) for field in chosen]
    return msgspec.defstruct(shape.__name__, untyped, bases=(shape,), kw_only=True)
