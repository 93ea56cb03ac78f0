"""Picks out the logprobs of the tokens that make up an answer's text, and not its reasoning, calls or markers."""

from collections import deque

from headrace.core.sampling import TokenLogprob
from headrace.service.outputs.sample import Delta, Sample
from headrace.text.chat.parsers.pieces import BrokenCall, Piece, Reasoning, Text, joined
from headrace.text.detokenizer import Detokenizer
from headrace.text.tokenizer import Tokenizer


def separates_reasoning(sample: Sample) -> bool:
    # A document's sample joins several outputs, which one parser cannot read.
    return sample.plan.splits_off_reasoning and sample.page_groups is None


class ContentLogprobs:
    """Follows one sample that `separates_reasoning`, and returns the logprobs of the tokens that overlap its text.

    A parser does not say where in the output a piece came from. So this class runs a parser of its own, one character
    at a time. Each piece then appears as early as it can, and is found at or near the end of the output read so far.
    The result therefore does not depend on how the tokens were grouped into deltas. Offsets count characters.
    """

    def __init__(self, tokenizer: Tokenizer, sample: Sample) -> None:
        parser = sample.plan.parser()
        assert parser is not None
        stop = sample.request.stop if sample.request else sample.sampling.stop
        self._parser = parser
        self._special_ids = tokenizer.special_ids
        self._detokenizer = Detokenizer(tokenizer, sample.prompt_ids, stop.skip_special_tokens, stop.shown_tokens)
        self._decoded_chars = 0
        self._tokens: deque[tuple[int, int, TokenLogprob]] = deque()  # the start and end of each undecided token
        self._unplaced: list[str] = []  # the output after the last piece that was found
        self._unplaced_start = 0
        self._last_kind: type[Piece] | None = None

    def select(self, delta: Delta) -> list[TokenLogprob]:
        """Returns the logprobs for the text that is now certain, which may include tokens of earlier deltas."""
        for item in delta.logprobs:
            self._add_token(item)
        selected: list[TokenLogprob] = []
        for character in delta.text:
            self._unplaced.append(character)
            if pieces := self._parser.feed(character):
                selected += self._place(pieces)
        if delta.sample.finish_info:
            selected += self._place(self._parser.finish("", delta.sample.outcome in ("length", "abort")))
        return selected

    def _add_token(self, item: TokenLogprob) -> None:
        start = self._decoded_chars
        self._decoded_chars += len(self._detokenizer.push([item.token]))
        if self._decoded_chars > start or item.token not in self._special_ids:
            # An ordinary token that completes no character holds some bytes of the next one.
            self._tokens.append((start, max(self._decoded_chars, start + 1), item))

    def _place(self, pieces: list[Piece]) -> list[TokenLogprob]:
        selected: list[TokenLogprob] = []
        for piece in joined(pieces):
            if isinstance(piece, Reasoning | Text | BrokenCall):
                start, end = self._find(piece.text, continues=type(piece) is self._last_kind)
                while self._tokens and not isinstance(piece, Reasoning) and self._tokens[0][0] < end:
                    _, token_end, item = self._tokens.popleft()
                    if token_end > start:
                        selected.append(item)
            self._last_kind = Text if isinstance(piece, BrokenCall) else type(piece)
        return selected

    def _find(self, text: str, continues: bool) -> tuple[int, int]:
        """Returns the start and end of a piece's text in the output, and discards the output up to that end."""
        output, offset = "".join(self._unplaced), self._unplaced_start
        start = 0 if continues and output.startswith(text) else output.rfind(text)
        if start < 0:  # A parser may put whitespace in front of a piece, such as a blank line between two messages.
            text = text.lstrip()
            start = output.rfind(text)
        start, end = (0, len(output)) if start < 0 else (start, start + len(text))
        self._unplaced, self._unplaced_start = [output[end:]], offset + end
        return offset + start, offset + end
