"""Type-checks the long lists of a large request body, a slice at a time.

msgspec would hold the GIL while it checked a whole list, which would stall every stream. Each long list is therefore
checked here first, and the body is then parsed with a schema that accepts any value for those fields.
"""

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
        long_fields = [field for field in fields(schema) if _is_long(raw.get(field.encode_name))]
        if checked := tuple(field.name for field in long_fields if _convert_field(raw, field)):
            return cast(T, parse_decoded(raw, _without_type_checks(schema, checked)))
    return parse_decoded(raw, schema)


def _is_long(value: object) -> bool:
    """Whether `value` is a list that takes more than one slice."""
    if not isinstance(value, list):
        return False
    first_slice = next(_slices(value), value)
    return len(first_slice) < len(value)


def _convert_field(raw: dict[str, Any], field: FieldInfo) -> bool:
    """Type-checks and converts the list in one field of `raw`, stores it back, and returns whether it was valid.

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
    """Whether the field's type allows a list this long. Each slice could pass a `max_length` that the whole exceeds."""
    match kind:
        case inspect.UnionType(types=members):
            return any(_allows_length(member, length) for member in members)
        case inspect.Metadata(type=inner):
            return _allows_length(inner, length)
    return isinstance(kind, inspect.ListType) and (kind.max_length is None or length <= kind.max_length)


def _slices(items: list[Any]) -> Iterator[list[Any]]:
    """Splits a list into slices of about `_SLICE_VALUES` values.

    An inner list, such as one prompt in a batch of token ids, counts as its length, and is never split.
    """
    for span_start in range(0, len(items), _SLICE_VALUES):
        span = items[span_start : span_start + _SLICE_VALUES]
        start = num_values = 0
        if list in set(map(type, span)):
            for end, item in enumerate(span, 1):
                num_values += len(item) if type(item) is list else 1
                if num_values >= _SLICE_VALUES:
                    yield span[start:end]
                    start, num_values = end, 0
        if start < len(span):
            yield span[start:]


@cache
def _without_type_checks(schema: type[msgspec.Struct], names: tuple[str, ...]) -> type[msgspec.Struct]:
    """Returns a subclass of `schema` in which the named fields accept any value."""
    chosen = [field for field in fields(schema) if field.name in names]
    untyped = [(field.name, Any, msgspec.field(name=field.encode_name)) for field in chosen]
    return msgspec.defstruct(schema.__name__, untyped, bases=(schema,), kw_only=True)
