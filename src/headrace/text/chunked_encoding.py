"""Tokenizes a long text in overlapping chunks, because `tokenizers` needs about 500 bytes per input character.

A cut changes only the tokens near it. So two chunks are joined in the middle of their overlap, and only if they have
the same tokens there. If they do not, the first chunk grows.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Final, NamedTuple

import tokenizers

from headrace.core.errors import InvalidRequestError
from headrace.utils.cancellation import check_cancelled

MAX_CHUNK_CHARS: Final = 1 << 17
_CHUNK_CHARS: Final = 1 << 14
_MARGIN_CHARS: Final = 512  # The overlap is three of these: a lead-in, the part that is compared, and a lead-out.
_LOOKAHEAD_CHARS: Final = 64
# Start offsets to try. In repetitive text a chunk must align with the previous one, despite a prefix space or digit
# grouping.
_SHIFTS: Final = (0, 1, -1, 2, -2)
# How a run of these is split can depend on what ends it, however far away that is.
_RUNS: Final = (re.compile(r"\s*"), re.compile(r"[A-Z]*"))


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    starts_word: bool


class _Chunk:
    def __init__(self, start: int, end: int, encoding: tokenizers.Encoding) -> None:
        self.start, self.end = start, end
        self.ids: list[int] = encoding.ids
        self._encoding = encoding

    def index_at(self, position: int) -> int:
        """Returns the index of the first token that ends after `position`, an offset in the whole text."""
        return bisect_right(range(len(self.ids)), position, key=lambda index: self.span(index)[1])

    def span(self, index: int) -> tuple[int, int]:
        start, end = self._encoding.token_to_chars(index) or (0, 0)
        return self.start + start, self.start + end

    def tokens_between(self, low: int, high: int) -> list[_Token]:
        tokens = []
        word = self._encoding.token_to_word
        for index in range(self.index_at(low), len(self.ids)):
            start, end = self.span(index)
            if start >= high:
                break
            starts_word = start > low and index > 0 and word(index) != word(index - 1)
            tokens.append(_Token(self.ids[index], max(start, low), min(end, high), starts_word))
        return tokens


class ChunkedText:
    def __init__(self, backend: tokenizers.Tokenizer, text: str) -> None:
        self._text = text
        self._encode = lru_cache(maxsize=2)(lambda part: backend.encode_batch([part], add_special_tokens=False)[0])
        # Unigram chooses among all splits of a whole word, so agreement inside a word proves nothing.
        self._joins_inside_words = not isinstance(backend.model, tokenizers.models.Unigram)
        self._run_start = self._run_end = self._run_last_newline = -1

    def ids(self) -> Iterator[list[int]]:
        """Yields the text's token ids one chunk at a time, without adding special tokens."""
        chunk, taken = self._encode_chunk(0, _CHUNK_CHARS), 0
        while chunk.end < len(self._text):
            boundary = chunk.end - 2 * _MARGIN_CHARS
            if next_chunk := self._next_chunk(chunk, boundary):
                yield chunk.ids[taken : chunk.index_at(boundary)]
                chunk, taken = next_chunk, next_chunk.index_at(boundary)
            elif (size := 2 * (chunk.end - chunk.start)) <= MAX_CHUNK_CHARS:
                chunk = self._encode_chunk(chunk.start, size)
            else:
                raise InvalidRequestError(
                    f"Near character {boundary}, the text has a word that this tokenizer can read only as a whole. "
                    f"The limit for one is about {MAX_CHUNK_CHARS} characters."
                )
        yield chunk.ids[taken:]

    def _next_chunk(self, chunk: _Chunk, boundary: int) -> _Chunk | None:
        """Returns a next chunk that has the same tokens as `chunk` at `boundary`, or None if there is none."""
        expected = chunk.tokens_between(boundary, boundary + _MARGIN_CHARS)
        if expected and not self._joins_inside_words and not any(token.starts_word for token in expected):
            return None
        start = boundary - _MARGIN_CHARS
        if index := chunk.index_at(start):
            start = max(chunk.span(index - 1)[1], start - _MARGIN_CHARS)
        for shift in _SHIFTS:
            next_chunk = self._encode_chunk(start + shift, _CHUNK_CHARS)
            if next_chunk.tokens_between(boundary, boundary + _MARGIN_CHARS) == expected:
                return next_chunk
        return None

    def _encode_chunk(self, start: int, size: int) -> _Chunk:
        check_cancelled()
        end = start + size
        return _Chunk(start, end, self._encode(self._text[start:end] + self._lookahead(end)))

    def _lookahead(self, position: int) -> str:
        """Returns the text just after `position`, shortening a run of whitespace or capitals that continues there."""
        text = self._text
        run = next((run for run in _RUNS if run.fullmatch(text, position - 1, position)), None)
        if run is None or position >= len(text):
            return text[position : position + _LOOKAHEAD_CHARS]
        if not self._run_start <= position <= self._run_end:
            self._run_start, self._run_end = position, _end_of_run(run, text, position)
            self._run_last_newline = max(text.rfind(newline, position, self._run_end) for newline in "\r\n")
        newline = "\n" if self._run_last_newline >= position else ""
        return newline + text[self._run_end : self._run_end + _LOOKAHEAD_CHARS]


def _end_of_run(run: re.Pattern[str], text: str, position: int) -> int:
    """Returns where the run ends. Matches in short steps, because a regex holds the GIL."""
    while (step := run.match(text, position, position + _CHUNK_CHARS)) and step.end() > position:
        position = step.end()
    return position
