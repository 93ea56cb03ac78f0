"""The one answer that the windows of a document add up to."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import astuple, replace

from headrace.core.messages import (
    Aborted,
    DraftCounts,
    FinishInfo,
    FinishReason,
    ReachedLength,
    RequestOutput,
    RestoredPrefix,
    Timings,
    WeightSpan,
)
from headrace.service.outputs.answer_reader import Piece, Text, joined
from headrace.service.outputs.sample import Delta, Sample, WindowReport
from headrace.service.protocol.sampling import Sampling
from headrace.text.tokenizer import Tokenizer


class JoinedSample(Sample):
    """It keeps no window, so a finished one's prompt and pixels are freed however slow the reader is."""

    def __init__(self, rid: str, parents: tuple[str, ...], sampling: Sampling, version: str, separator: str) -> None:
        super().__init__(0, rid, parents, sampling, version)
        self.windows: list[WindowReport] = []
        self._separator = separator
        self._prompt_tokens = 0
        self._cached: Counter[str] = Counter()  # by tier
        self._endings: list[FinishInfo] = []
        self._prompt_spans: list[WeightSpan] = []
        self._before = (0, 0)  # retractions and reasoning tokens, of the windows that have ended
        self._unread: list[tuple[str, list[Piece]]] = []
        self._window_text: list[str] = []

    @property
    def prompt_tokens(self) -> int:
        return self._prompt_tokens

    def absorb(self, delta: Delta, pages: range) -> RequestOutput:
        """Takes in what is new in a window that has run, and says the same as an output of the whole."""
        window = delta.choice
        if delta.first:
            self._begin(window)
        self._unread.append((delta.text, delta.pieces))
        self._window_text += [piece.text for piece in delta.pieces if isinstance(piece, Text)]
        retractions, self.reasoning_tokens = (
            self._before[0] + window.num_retractions,
            self._before[1] + window.reasoning_tokens,
        )
        if window.ending:
            self._before = retractions, self.reasoning_tokens
            self._end(window, window.ending, pages)
        output = self._output(window.weight_version, retractions)
        output.tokens, output.logprobs = delta.tokens, delta.logprobs
        return output

    def last_output(self, reason: FinishReason | None, version: str) -> RequestOutput:
        """With no `reason`, every window has run to its end, and one that was cut short speaks for all."""
        endings = self._endings
        reasons = [ending.reason for ending in endings]
        reason = reason or next((each for each in reasons if isinstance(each, ReachedLength)), reasons[-1])
        spans: list[WeightSpan] = []
        for ending in endings:
            _append(spans, ending.weight_spans, spans[-1].end if spans else 0)
        drafts = [astuple(ending.drafts) for ending in endings if ending.drafts]
        output = self._output(version, self.num_retractions)
        output.ending = FinishInfo(
            reason,
            spans or [WeightSpan(version, 0, 0)],
            Timings(*_sums([(0.0, 0.0, 0.0), *(astuple(ending.timings) for ending in endings)])),
            self._prompt_spans or None,
            DraftCounts(*map(int, _sums(drafts))) if drafts else None,
        )
        return output

    def _begin(self, window: Sample) -> None:
        assert window.request is not None
        if self.request is None:
            self.request, self.plan = replace(window.request, mm_items=()), window.plan
        elif self._separator:
            self._unread.append((self._separator, [Text(self._separator)]))
        self._prompt_tokens += window.prompt_tokens
        self._cached.update(window.cached_by_tier)

    def _end(self, window: Sample, ending: FinishInfo, pages: range) -> None:
        self._endings.append(replace(ending, path=[]))
        _append(self._prompt_spans, ending.prefill_spans or [], self._prompt_tokens - window.prompt_tokens)
        text, self._window_text = "".join(self._window_text), []
        outcome = window.outcome
        assert outcome is not None
        self.windows.append(
            WindowReport(pages[0], pages[-1], text, window.prompt_tokens, window.completion_tokens, outcome)
        )

    def _output(self, version: str, retractions: int) -> RequestOutput:
        cached = self._cached.total()
        output = RequestOutput(-1, [], version, cached, retractions)
        if restored := cached - self._cached["device"]:
            output.restored = RestoredPrefix("storage" if self._cached["storage"] else "host", restored)
        return output

    def _read(self, tokenizer: Tokenizer, tokens: list[int]) -> tuple[str, list[Piece]]:
        unread, self._unread = self._unread, []
        return "".join(text for text, _ in unread), joined(piece for _, pieces in unread for piece in pieces)


def has_run(window: Sample) -> bool:
    """False of one that has yet to report, or was aborted before its first token."""
    return bool(window.completion_tokens or (window.ending and not isinstance(window.ending.reason, Aborted)))


def _append(spans: list[WeightSpan], later: list[WeightSpan], offset: int) -> None:
    for span in later:
        if span.end > span.start:
            start = spans.pop().start if spans and spans[-1].version == span.version else offset + span.start
            spans.append(WeightSpan(span.version, start, offset + span.end))


def _sums(rows: Iterable[tuple[float, ...]]) -> list[float]:
    return [sum(column) for column in zip(*rows, strict=True)]
