"""A sample's text as the client sees it: cut at its stop string, and the same whether or not it is streamed."""

from headrace.core.messages import FinishReason, Stopped
from headrace.core.sampling import StopMatch, StopRule
from headrace.text.detokenizer import Detokenizer
from headrace.text.stops import MAX_REGEX_MATCH, partial_stop_length
from headrace.text.tokenizer import Tokenizer


class OutputText:
    """Detokenizes a sample incrementally, and holds back text that could begin a stop string or a regex match."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: StopRule, trim_stop: bool) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt, stop.skip_special_tokens, stop.shown_tokens)
        self._trim_stop = trim_stop
        self._stops = stop.strings if trim_stop else ()
        self._regex_holdback = max(map(_max_match_chars, stop.regexes), default=0) if trim_stop else 0
        self._held_back = ""
        self._released_chars = 0

    def advance(self, tokens: list[int]) -> str:
        """Returns the new text that can no longer be part of a stop string or regex."""
        text = self._held_back + self._detokenizer.push(tokens)
        if not self._stops and not self._regex_holdback:
            self._released_chars += len(text)
            return text
        safe_chars = max(0, len(text) - max(partial_stop_length(text, self._stops), self._regex_holdback))
        self._held_back = text[safe_chars:]
        self._released_chars += safe_chars
        return text[:safe_chars]

    def finish(self, tokens: list[int], reason: FinishReason) -> str:
        """Returns all remaining text."""
        matched = reason.matched if isinstance(reason, Stopped) else None
        if isinstance(matched, int) and self._trim_stop:
            tokens = tokens[:-1]
        text = self._held_back + self._detokenizer.push(tokens) + self._detokenizer.flush()
        if isinstance(matched, StopMatch):
            end = matched.start if self._trim_stop else matched.end
            return text[: max(0, end - self._released_chars)]
        return text


def _max_match_chars(regex: str) -> int:
    """Returns an upper bound on the length of a match. Only repetition makes a match longer than its pattern."""
    return MAX_REGEX_MATCH if set(regex) & set("*+{") else len(regex)
