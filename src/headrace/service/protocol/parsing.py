"""Converts a client's plain data to typed structs, with errors that name the field."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar, cast

import msgspec

from headrace.core.errors import Field, InvalidRequestError
from headrace.service.protocol.unimplemented_fields import CONTROL, UnimplementedFields

T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Any])

_SLICE_ITEMS: Final = 1 << 16


class MalformedRequestError(InvalidRequestError):
    """The input has the wrong shape or type, as opposed to a wrong value."""


class UnknownFieldError(InvalidRequestError):
    """An unknown key, which is refused because it might have been meant to change the result."""


def parse(raw: object, shape: type[T]) -> T:
    """Parses a request body. A null is the same as an absent field."""
    if isinstance(raw, dict):
        for name, value in _without_nulls(raw).items():
            _check_encodable(name, value)
    return parse_decoded(raw, shape)


def parse_decoded(raw: object, shape: type[T]) -> T:
    """Like `parse`, but skips the check for invalid Unicode. Use it for data that msgspec decoded, and so checked."""
    if not isinstance(raw, dict):
        raise MalformedRequestError("The request body must be a JSON object.")
    fields = {name: value for name, value in raw.items() if value is not None and not _is_blank_session(name, value)}
    unimplemented_fields(shape).check(fields, getattr(shape, "__struct_fields__", ()))
    if isinstance(document := fields.get("document"), dict):
        fields["document"] = whole_numbers(_without_nulls(document))
    return convert(fields, shape, MalformedRequestError)


def unimplemented_fields(shape: type) -> UnimplementedFields:
    """Returns the table of other servers' fields that a request type refuses or ignores.

    A type that reaches the model must declare its table in the class variable `unimplemented_fields`. Any other type
    gets the table of the control routes.
    """
    return getattr(shape, "unimplemented_fields", CONTROL)


def _is_blank_session(name: str, value: object) -> bool:
    return name == "session_params" and not (_without_nulls(value) if isinstance(value, dict) else value)


def convert(
    fields: Mapping[str, Any], shape: type[T], error_class: type[InvalidRequestError], strict: bool = True
) -> T:
    try:
        return msgspec.convert(whole_numbers(fields), shape, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `$.")
        if not problem:
            raise error_class(f"{error}.") from None
        path = path.rstrip("`")
        raise error_class((Field(path), f" is invalid: {problem}.")) from None


def whole_numbers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Converts whole floats to ints. JSON has one number type, and pandas writes 16 as `16.0` in a column with gaps."""
    whole = {name: int(value) for name, value in fields.items() if isinstance(value, float) and value.is_integer()}
    return {**fields, **whole}


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _check_encodable(name: str, value: object) -> None:
    """Refuses a value that has a lone surrogate, or that nests too deeply to encode.

    A lone surrogate is valid in JSON and in a Python string, but has no UTF-8 form for a tokenizer or a reply.
    """
    try:
        msgspec.json.encode((name, value))
    except (UnicodeEncodeError, RecursionError):
        label = ascii(name)[1:-1]
        raise MalformedRequestError((Field(label), " holds invalid Unicode or is nested too deeply.")) from None


def token_lists(field: str, value: Sequence[int | str | list[int]]) -> tuple[list[list[int]], bool]:
    """Parses one list of token ids or a batch of such lists. Returns the lists, and whether they were a batch."""
    item_types = {item_type for piece in slices(value) for item_type in set(map(type, piece))}
    if item_types == {list}:
        return cast(list[list[int]], value), True
    if item_types <= {int}:
        return [cast(list[int], value)], False
    raise MalformedRequestError((Field(field), " mixes items of different types."))


def text_or_input_ids(
    text: str | list[str] | None, input_ids: list[int | list[int]] | None
) -> tuple[Sequence[str | list[int]], bool]:
    """Returns the prompts of a request that has these two fields, and whether they are a batch."""
    if input_ids is not None and text is None:
        return token_lists("input_ids", input_ids)
    if text is not None and input_ids is None:
        return ([text], False) if isinstance(text, str) else (text, True)
    raise InvalidRequestError(("Give exactly one of ", Field("text"), " and ", Field("input_ids"), "."))


def texts_or_token_lists(
    field: str, value: str | Sequence[int | str | list[int]]
) -> tuple[Sequence[str | list[int]], bool]:
    """Like `token_lists`, for a field that may also hold a text or a list of texts."""
    if isinstance(value, str):
        return [value], False
    if value and all(isinstance(item, str) for item in value):
        return cast(list[str], value), True
    return token_lists(field, value)


def slices(items: S) -> Iterator[S]:
    """Splits `items` so that a C call on one slice holds the GIL only briefly."""
    return (cast(S, items[start : start + _SLICE_ITEMS]) for start in range(0, len(items), _SLICE_ITEMS))


def per_prompt(field: str, value: list[T] | T, count: int) -> list[T]:
    """Broadcasts a value over a batch, unless it already has one item for each prompt."""
    if not isinstance(value, list):
        return [value] * count
    return one_each(field, value, count)


def one_each(field: str, values: list[T], count: int) -> list[T]:
    """Returns `values`, after checking that it has exactly one item for each of the `count` prompts."""
    if len(values) != count:
        raise InvalidRequestError((Field(field), f" has {len(values)} items for {count} prompts."))
    return values


def check_token_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    for piece in slices(ids):
        if (wrong := min(piece)) < 0 or (wrong := max(piece)) >= vocab_size:
            raise InvalidRequestError((Field(field), f" holds token id {wrong}, outside 0 to {vocab_size - 1}."))
