"""Incremental detokenization: turns output tokens into text as they arrive."""

import codecs
from itertools import islice

from headrace.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED_CHARACTER = 3  # in bytes, so also in tokens


class Detokenizer:
    """Streams each token's bytes through a UTF-8 decoder, so the text cannot depend on how tokens are grouped."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool, shown: frozenset[int] = frozenset()
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._shown = shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        tail = islice(filter(None, map(self._bytes, reversed(prompt))), _LONGEST_UNFINISHED_CHARACTER)
        self._context: bytes | None = b"".join(reversed(list(tail)))  # None once the output has begun

    def push(self, tokens: list[int]) -> str:
        """Returns the characters that these tokens complete."""
        data = bytearray()
        for token in tokens:
            piece = self._bytes(token)
            if piece and self._context is not None:
                self._utf8.decode(self._context)  # keeps a character that the prompt left unfinished
                piece = piece if self._context else self._tokenizer.first_token_bytes(token)
                self._context = None
            data += piece
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Ends the text. An unfinished character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token: int) -> bytes:
        return b"" if token in self._skipped and token not in self._shown else self._tokenizer.token_bytes(token)
