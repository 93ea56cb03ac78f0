"""Encodes a long text in overlapping windows, because the library takes about 500 bytes for each character it is given.

A cut changes only the tokens near it. So two windows are joined in the middle of their overlap, and only if they have
the same tokens there. If they do not, the first window grows.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Final, NamedTuple

import tokenizers

from headrace.core.errors import InvalidRequestError
from headrace.utils.cancellation import check_cancelled

MAX_WINDOW_CHARS: Final = 1 << 17
_WINDOW_CHARS: Final = 1 << 14
_MARGIN_CHARS: Final = 512  # The overlap is three of these: a lead-in, the part that is compared, and a lead-out.
_LOOKAHEAD_CHARS: Final = 64
# In repetitive text a window must start in step with the one before, in spite of a prefix space or groups of digits.
_SHIFTS: Final = (0, 1, -1, 2, -2)
# How a run of these is split can depend on what ends it, however far away that is.
_RUNS: Final = (re.compile(r"\s*"), re.compile(r"[A-Z]*"))


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    starts_word: bool


class _Window:
    def __init__(self, start: int, end: int, encoding: tokenizers.Encoding) -> None:
        self.start, self.end = start, end
        self.ids: list[int] = encoding.ids
        self._encoding = encoding

    def index_at(self, position: int) -> int:
        """The index of the first token that ends after this position of the whole text."""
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


class WindowedText:
    def __init__(self, backend: tokenizers.Tokenizer, text: str) -> None:
        self._text = text
        self._encode = lru_cache(maxsize=2)(lambda part: backend.encode_batch([part], add_special_tokens=False)[0])
        # Unigram chooses among all splits of a whole word, so agreement inside a word proves nothing.
        self._joins_inside_words = not isinstance(backend.model, tokenizers.models.Unigram)
        self._run_start = self._run_end = self._run_last_newline = -1

    def ids(self) -> Iterator[list[int]]:
        """The text's tokens, without the tokenizer's own markers, a window at a time."""
        window, taken = self._window(0, _WINDOW_CHARS), 0
        while window.end < len(self._text):
            joint = window.end - 2 * _MARGIN_CHARS
            if following := self._following(window, joint):
                yield window.ids[taken : window.index_at(joint)]
                window, taken = following, following.index_at(joint)
            elif (size := 2 * (window.end - window.start)) <= MAX_WINDOW_CHARS:
                window = self._window(window.start, size)
            else:
                raise InvalidRequestError(
                    f"Near character {joint}, the text has a word that this tokenizer can read only as a whole. "
                    f"The limit for one is about {MAX_WINDOW_CHARS} characters."
                )
        yield window.ids[taken:]

    def _following(self, window: _Window, joint: int) -> _Window | None:
        expected = window.tokens_between(joint, joint + _MARGIN_CHARS)
        if expected and not self._joins_inside_words and not any(token.starts_word for token in expected):
            return None
        start = joint - _MARGIN_CHARS
        if index := window.index_at(start):
            start = max(window.span(index - 1)[1], start - _MARGIN_CHARS)
        for shift in _SHIFTS:
            following = self._window(start + shift, _WINDOW_CHARS)
            if following.tokens_between(joint, joint + _MARGIN_CHARS) == expected:
                return following
        return None

    def _window(self, start: int, size: int) -> _Window:
        check_cancelled()
        end = start + size
        return _Window(start, end, self._encode(self._text[start:end] + self._lookahead(end)))

    def _lookahead(self, position: int) -> str:
        """What follows `position`, with a run that goes on from there cut short."""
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
    """It takes short steps, because a regex holds the GIL."""
    while (step := run.match(text, position, position + _WINDOW_CHARS)) and step.end() > position:
        position = step.end()
    return position
