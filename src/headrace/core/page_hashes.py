"""Content hashes of KV pages, which identify a page wherever it is stored (vLLM's block hashes)."""

import struct
from hashlib import sha256
from typing import Final

from headrace.core.step import PAGE_TOKENS

_PAGE: Final = struct.Struct(f"<{PAGE_TOKENS}q")


class PageHashes:
    """Maps a page index to the hash of that full page's tokens and all tokens before them.

    Hashes are computed on demand, and `tokens` may grow.
    """

    __slots__ = ("_hashes", "_tokens")

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._hashes: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        hashes = self._hashes
        while len(hashes) <= index:
            start = len(hashes) * PAGE_TOKENS
            before = hashes[-1] if hashes else b""
            hashes.append(sha256(before + _PAGE.pack(*self._tokens[start : start + PAGE_TOKENS])).digest())
        return hashes[index]
