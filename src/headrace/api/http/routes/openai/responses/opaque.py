"""Packs a text into the `encrypted_content` of a reasoning or compaction item, and unpacks it again.

Clients hand that field back unread. It holds the text itself, encoded but neither encrypted nor signed, so any server
can read it without a stored response or a shared key. A client can therefore also forge it, and the unpacked text must
get no more trust than the rest of the request.
"""

from base64 import b64decode, b64encode
from typing import Final

_PREFIX: Final = "headrace.1."


def pack(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack(content: object) -> str | None:
    """Returns None if the content is damaged, or if another provider wrote it."""
    if not isinstance(content, str) or not content.startswith(_PREFIX):
        return None
    try:
        return b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
