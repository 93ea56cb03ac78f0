"""Parses a large protobuf message in pieces, and counts the values of each piece before it is parsed.

Parsing the message at once would have two problems. Protobuf's parser is one C call that holds the GIL, which would
stall every stream. And a value that takes two bytes on the wire can take a hundred times as much memory once it is
parsed, so a limit on the message's size does not limit its memory enough.
"""

from typing import Final, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from headrace.core.errors import InvalidRequestError
from headrace.utils.cancellation import check_cancelled

MAX_NUMBERS: Final = 1 << 22
MAX_STRINGS: Final = 1 << 19  # The keys of a `logit_bias` count too.
MAX_MESSAGES: Final = 1 << 16
SMALL_MESSAGE_BYTES: Final = 2 * MAX_MESSAGES  # A message of this size cannot exceed any of those limits.

_PIECE_BYTES: Final = 1 << 18
_MAX_DEPTH: Final = 100  # Protobuf's own parser has the same limit on nesting.
# These are protobuf's wire types. Each field starts with a tag, a varint that holds `field_number << 3 | wire_type`.
_VARINT: Final = 0
_DELIMITED: Final = 2
_START_GROUP: Final = 3
_END_GROUP: Final = 4
_WIRE_WIDTHS: Final = {1: 8, 5: 4, _START_GROUP: 0, _END_GROUP: 0}  # the bytes after the tag, by wire type
_PACKED_WIDTHS: Final = {
    **dict.fromkeys((FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_FIXED32, FieldDescriptor.TYPE_SFIXED32), 4),
    **dict.fromkeys((FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FIXED64, FieldDescriptor.TYPE_SFIXED64), 8),
}
_STRING_TYPES: Final = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
# Every byte of a varint except the last has its high bit set. Deleting these byte values from a run of varints
# therefore leaves one byte for each varint.
_CONTINUATION_BYTES: Final = bytes(range(0x80, 0x100))


def parse_in_pieces(body: bytes, message: Message) -> None:
    """Fills `message`. Raises `InvalidRequestError` past a limit, and `DecodeError` for a broken message."""
    _Reader(body).read(cast(Descriptor, message.DESCRIPTOR), 0, len(body), (), message)


class _Quota:
    """Counts down how many more values of one kind a message may hold, and rejects the request beyond that."""

    def __init__(self, limit: int, unit: str) -> None:
        self._left = limit
        self._problem = f"takes the request past its limit of {limit} {unit}"

    def spend(self, count: int, path: tuple[str, ...], field: FieldDescriptor | None) -> None:
        self._left -= count
        if self._left < 0:
            name = f"`{'.'.join((*path, field.name)[:2])}`" if field else "An unknown field"
            raise InvalidRequestError(f"{name} {self._problem}.")


class _Reader:
    """Walks the wire format of a message, and charges each value to a quota before protobuf parses it.

    Protobuf allows a message to be split between any two fields: merging the parts one after the other gives the same
    result as parsing the whole. The reader therefore hands protobuf about `_PIECE_BYTES` of whole fields at a time.
    """

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._numbers = _Quota(MAX_NUMBERS, "numbers")
        self._strings = _Quota(MAX_STRINGS, "strings")
        self._entries = _Quota(MAX_STRINGS, "map entries")
        self._messages = _Quota(MAX_MESSAGES, "nested messages")

    def read(self, descriptor: Descriptor, at: int, end: int, path: tuple[str, ...], target: Message | None) -> None:
        """Counts the fields between the byte offsets `at` and `end`, and merges them into `target` if one is given.

        `path` holds the names of the enclosing fields. A nested message is usually only counted by the recursive call,
        and is merged later along with its parent's other fields. If it is larger than a piece and not repeated, it
        becomes the recursive call's `target`, and so is merged in pieces too.
        """
        if len(path) > _MAX_DEPTH:
            raise DecodeError
        fields, merged_to = descriptor.fields_by_number, at
        # A "group" is protobuf's obsolete way to nest fields between a start tag and an end tag. proto3 cannot declare
        # groups, so everything inside one is an unknown field. A piece must not end while a group is open.
        open_groups = 0
        while at < end:
            check_cancelled()
            tag_at = at
            number, wire_type, start, at = self._scan_field(at, end)
            field = None if open_groups else fields.get(number)
            if wire_type != _DELIMITED:
                open_groups += (wire_type == _START_GROUP) - (wire_type == _END_GROUP)
                self._numbers.spend(1, path, field)
            elif field is None or field.type in _STRING_TYPES:
                self._strings.spend(1, path, field)
            elif (nested := field.message_type) is None:
                self._count_packed(start, at, path, field)
            else:
                (self._entries if nested.GetOptions().map_entry else self._messages).spend(1, path, field)
                child = None
                if target is not None and at - start > _PIECE_BYTES and not field.is_repeated:
                    self._merge(target, merged_to, tag_at)
                    child, merged_to = getattr(target, field.name), at
                self.read(nested, start, at, (*path, field.name), child)
            if target is not None and (at == end or (at - merged_to >= _PIECE_BYTES and not open_groups)):
                self._merge(target, merged_to, at)
                merged_to = at

    def _merge(self, target: Message, start: int, end: int) -> None:
        target.MergeFromString(memoryview(self._body)[start:end])  # type: ignore[arg-type]

    def _count_packed(self, start: int, end: int, path: tuple[str, ...], field: FieldDescriptor) -> None:
        """Counts the numbers in a packed repeated field, which stores them back to back without tags."""
        if start == end or field.type in _PACKED_WIDTHS:
            self._numbers.spend(max((end - start) // _PACKED_WIDTHS.get(field.type, 1), 1), path, field)
            return
        for at in range(start, end, _PIECE_BYTES):
            piece = self._body[at : min(at + _PIECE_BYTES, end)]
            self._numbers.spend(max(len(piece.translate(None, _CONTINUATION_BYTES)), 1), path, field)

    def _scan_field(self, at: int, end: int) -> tuple[int, int, int, int]:
        """Returns the field's number, its wire type, and where its value starts and ends."""
        tag, start = self._varint(at, end)
        wire_type = tag & 7
        if wire_type == _VARINT:
            stop = self._varint(start, end)[1]
        elif wire_type == _DELIMITED:
            size, start = self._varint(start, end)
            stop = start + size
        elif wire_type in _WIRE_WIDTHS:
            stop = start + _WIRE_WIDTHS[wire_type]
        else:
            raise DecodeError
        if stop > end or tag >> 32:
            raise DecodeError
        return tag >> 3, wire_type, start, stop

    def _varint(self, at: int, end: int) -> tuple[int, int]:
        """Returns the varint's value, and the offset after it."""
        if at < end and (value := self._body[at]) < 0x80:
            return value, at + 1
        value = 0
        for index, byte in enumerate(self._body[at : min(at + 10, end)]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, at + index + 1
        raise DecodeError
