"""Finds stop strings and stop regexes in streamed output."""

from collections.abc import Iterable
from typing import Any, Final

import re2

from headrace.core.errors import InvalidRequestError
from headrace.core.sampling import StopMatch, StopRule
from headrace.text.detokenizer import Detokenizer
from headrace.text.tokenizer import Tokenizer

# In the worst case, an RE2 search costs the text's length times the size of the compiled pattern. The first two limits
# therefore bound the time that a stop regex takes for each output token.
MAX_REGEX_MATCH: Final = 1024  # the characters of earlier output that a pattern is searched in
MAX_REGEX_PROGRAM: Final = 2048  # the compiled instructions of all of a request's patterns
MAX_REGEX_LENGTH: Final = 2048  # the characters of one pattern


class TextStopMatcher:
    """Detokenizes one request's output, and searches it for the request's stop strings and stop regexes.

    Only the tail of the text is kept, as much as the longest possible match needs. A match's offsets still count from
    the start of the output, in characters of a `Detokenizer`'s text for the same tokens.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], rule: StopRule) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt, rule.skip_special_tokens, rule.shown_tokens)
        self._strings = tuple(filter(None, rule.strings))
        self._regexes = {pattern: _compile(pattern) for pattern in rule.regexes}
        # For each pattern, every match that starts before this offset has been reported already.
        self._search_from = dict.fromkeys(rule.regexes, 0)
        self._max_tail_chars = max([MAX_REGEX_MATCH if rule.regexes else 1, *map(len, self._strings)])
        self._tail = ""
        self._dropped_chars = 0  # the length of the text before `_tail`

    def feed(self, token: int) -> StopMatch | None:
        """Adds a token, and returns the earliest match that ends within the text that this token added, or None."""
        new = self._detokenizer.push([token])
        if not new:
            return None
        old_chars = len(self._tail)
        text = self._tail + new
        matches = [match for string in self._strings if (match := self._find_string(string, text, old_chars))]
        matches += [match for pattern in self._regexes if (match := self._find_regex(pattern, text, old_chars))]
        self._tail = text[-self._max_tail_chars :]
        self._dropped_chars += len(text) - len(self._tail)
        return min(matches, key=lambda match: (match.start, match.end)) if matches else None

    def _find_string(self, string: str, text: str, old_chars: int) -> StopMatch | None:
        start = text.find(string, max(0, old_chars - len(string) + 1))
        if start < 0:
            return None
        return StopMatch(string, self._dropped_chars + start, self._dropped_chars + start + len(string))

    def _find_regex(self, pattern: str, text: str, old_chars: int) -> StopMatch | None:
        # Once earlier output has been dropped, `text` no longer begins where the output does. The search then starts at
        # index 1 or later, so that `^` cannot match at the beginning of `text`.
        start = max(self._search_from[pattern] - self._dropped_chars, min(self._dropped_chars, 1))
        while found := self._regexes[pattern].search(text, start):
            if found.end() > old_chars:
                return StopMatch(pattern, self._dropped_chars + found.start(), self._dropped_chars + found.end())
            start = max(found.end(), found.start() + 1)
            self._search_from[pattern] = self._dropped_chars + start
        return None


def check_stop_regexes(patterns: Iterable[str]) -> None:
    """Raises `InvalidRequestError` if a pattern is invalid or matches empty text, or if the patterns exceed a limit."""
    program = 0
    for pattern in patterns:
        if len(pattern) > MAX_REGEX_LENGTH:
            raise _invalid(f"is longer than {MAX_REGEX_LENGTH} characters")
        try:
            regex = _compile(pattern)
        except UnicodeEncodeError:
            raise _invalid("has a lone surrogate") from None
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise _invalid(f"{pattern!r} is not an RE2 pattern (no lookaround, no backreferences): {reason}") from None
        if regex.search(""):
            raise _invalid(f"{pattern!r} matches empty text, so it would stop every answer at once")
        program += regex.programsize
        if program > MAX_REGEX_PROGRAM:
            raise _invalid(f"is too complex: it may compile to {MAX_REGEX_PROGRAM} instructions in all")


def partial_stop_length(text: str, stops: tuple[str, ...]) -> int:
    """Returns how many characters at the end of `text` could still grow into a stop string."""
    longest = 0
    for stop in filter(None, stops):
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 1 << 20
    return re2.compile(pattern, options)


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"stop_regex {problem}.", "stop_regex")
