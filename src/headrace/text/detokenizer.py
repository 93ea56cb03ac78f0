"""Incremental detokenization: turns output tokens into text as they arrive."""

import codecs
from itertools import islice

from headrace.text.tokenizer import Tokenizer

# An unfinished UTF-8 character has at most three bytes, so it is spread over at most three tokens.
_LONGEST_UNFINISHED_CHARACTER = 3


class Detokenizer:
    """Streams each token's bytes through a UTF-8 decoder, so the text cannot depend on how tokens are grouped.

    The output continues `prompt`, and may complete a character that the prompt left unfinished. The special tokens in
    `shown` appear in the text even with `skip_special_tokens`.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool, shown: frozenset[int] = frozenset()
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._shown = shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        newest_first = filter(None, map(self._bytes, reversed(prompt)))
        tail = islice(newest_first, _LONGEST_UNFINISHED_CHARACTER)
        # The last bytes of the prompt. This becomes None once the output has begun.
        self._prompt_tail: bytes | None = b"".join(reversed(list(tail)))

    def push(self, tokens: list[int]) -> str:
        """Returns the characters that these tokens complete."""
        data = bytearray()
        for token in tokens:
            piece = self._bytes(token)
            if piece and self._prompt_tail is not None:
                # This is the first output token. Pass the prompt's last bytes through the UTF-8 decoder and discard the
                # text, so that the decoder holds the bytes of any character that the prompt left unfinished.
                self._utf8.decode(self._prompt_tail)
                piece = piece if self._prompt_tail else self._tokenizer.first_token_bytes(token)
                self._prompt_tail = None
            data += piece
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Ends the text. An unfinished character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token: int) -> bytes:
        return b"" if token in self._skipped and token not in self._shown else self._tokenizer.token_bytes(token)
