"""Tokenizes a long text in overlapping chunks, because `tokenizers` needs about 500 bytes per input character.

Cutting a text changes only the tokens near the cut. So two neighbouring chunks overlap, and if both have the same
tokens in the middle of the overlap, their token lists are joined there. If the tokens differ, the first chunk is made
longer and the join is tried again further on.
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
# Neighbouring chunks overlap by three stretches of this many characters, called margins. The chunks' tokens are
# compared in the middle margin. The outer two margins keep that comparison away from the ends of the chunks.
_MARGIN_CHARS: Final = 512
_LOOKAHEAD_CHARS: Final = 64
# The offsets to try for the start of the next chunk. In repetitive text, a prefix space or the grouping of digits can
# put a chunk's tokens out of step with the previous chunk's, and a small shift realigns them.
_SHIFTS: Final = (0, 1, -1, 2, -2)
# How a run of whitespace or capitals is tokenized can depend on the character that ends it, however far away that is.
_RUNS: Final = (re.compile(r"\s*"), re.compile(r"[A-Z]*"))


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    starts_word: bool


class _Chunk:
    """The tokens of `text[start:end]` and of a little lookahead. All character offsets refer to the whole text."""

    def __init__(self, start: int, end: int, encoding: tokenizers.Encoding) -> None:
        self.start, self.end = start, end
        self.ids: list[int] = encoding.ids
        self._encoding = encoding

    def index_at(self, position: int) -> int:
        """Returns the index of the first token that ends after `position`, an offset in the whole text."""
        return bisect_right(range(len(self.ids)), position, key=lambda index: self.char_range(index)[1])

    def char_range(self, index: int) -> tuple[int, int]:
        start, end = self._encoding.token_to_chars(index) or (0, 0)
        return self.start + start, self.start + end

    def tokens_between(self, low: int, high: int) -> list[_Token]:
        """Returns the tokens that overlap the characters from `low` to `high`, clipped to that range."""
        tokens = []
        word = self._encoding.token_to_word
        for index in range(self.index_at(low), len(self.ids)):
            start, end = self.char_range(index)
            if start >= high:
                break
            starts_word = start > low and index > 0 and word(index) != word(index - 1)
            tokens.append(_Token(self.ids[index], max(start, low), min(end, high), starts_word))
        return tokens


class ChunkedText:
    """Tokenizes one text chunk by chunk, to the same ids as tokenizing it whole.

    `ids` picks a boundary near the end of the current chunk, and looks for a next chunk that has the same tokens in the
    margin after that boundary. If there is one, the current chunk supplies the tokens before the boundary, and the next
    chunk takes over. Otherwise the current chunk doubles in size, up to `MAX_CHUNK_CHARS`.
    """

    def __init__(self, backend: tokenizers.Tokenizer, text: str) -> None:
        self._text = text
        self._encode = lru_cache(maxsize=2)(lambda part: backend.encode_batch([part], add_special_tokens=False)[0])
        # A Unigram tokenizer picks the best split of each whole word, so two chunks that agree on part of a word may
        # both be wrong. Its chunks are joined only if a word starts in the compared margin.
        self._joins_inside_words = not isinstance(backend.model, tokenizers.models.Unigram)
        # `_lookahead` remembers the last run of whitespace or capitals that it measured, because a long run may cover
        # many chunks.
        self._run_start = self._run_end = self._run_last_newline = -1

    def ids(self) -> Iterator[list[int]]:
        """Yields the text's token ids one chunk at a time, without adding special tokens."""
        chunk, first_unyielded = self._encode_chunk(0, _CHUNK_CHARS), 0
        while chunk.end < len(self._text):
            boundary = chunk.end - 2 * _MARGIN_CHARS
            if next_chunk := self._next_chunk(chunk, boundary):
                yield chunk.ids[first_unyielded : chunk.index_at(boundary)]
                chunk, first_unyielded = next_chunk, next_chunk.index_at(boundary)
            elif (size := 2 * (chunk.end - chunk.start)) <= MAX_CHUNK_CHARS:
                chunk = self._encode_chunk(chunk.start, size)
            else:
                raise InvalidRequestError(
                    f"Near character {boundary}, the text has a word that this tokenizer can read only as a whole. "
                    f"The limit for one is about {MAX_CHUNK_CHARS} characters."
                )
        yield chunk.ids[first_unyielded:]

    def _next_chunk(self, chunk: _Chunk, boundary: int) -> _Chunk | None:
        """Returns a next chunk that has the same tokens as `chunk` at `boundary`, or None if there is none."""
        expected = chunk.tokens_between(boundary, boundary + _MARGIN_CHARS)
        if expected and not self._joins_inside_words and not any(token.starts_word for token in expected):
            return None
        start = boundary - _MARGIN_CHARS
        # Start on a token boundary of `chunk`, if there is one within a margin.
        if index := chunk.index_at(start):
            start = max(chunk.char_range(index - 1)[1], start - _MARGIN_CHARS)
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
        """Returns the text to append to a chunk that ends at `position`, so that its last tokens see what follows.

        If a run of whitespace or capitals continues there, the rest of the run is left out, and the text after the run
        is returned instead. One newline stands in for any line breaks in the part that is left out.
        """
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
