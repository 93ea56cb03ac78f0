"""Names for a text's pages that hold wherever the pages are kept."""

import struct
from hashlib import sha256
from typing import Final

from headrace.core.step import PAGE_TOKENS

_PAGE: Final = struct.Struct(f"<{PAGE_TOKENS}q")


class PageHashes:
    """Each is of a whole page's tokens and all before them. `tokens` may grow, and only what is asked for is hashed."""

    __slots__ = ("_digests", "_tokens")

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._digests: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        digests = self._digests
        while len(digests) <= index:
            start = len(digests) * PAGE_TOKENS
            before = digests[-1] if digests else b""
            digests.append(sha256(before + _PAGE.pack(*self._tokens[start : start + PAGE_TOKENS])).digest())
        return digests[index]
