"""Joins the outputs of a document's page groups into one sample.

A page group is a run of consecutive document pages that go into one engine request. In this file, `group` is the
`Sample` of such a request.
"""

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
from headrace.service.outputs.sample import Delta, PageGroupReport, Sample
from headrace.service.protocol.sampling import Sampling
from headrace.text.tokenizer import Tokenizer


class JoinedSample(Sample):
    """The one sample that a document's client reads. Its output is the outputs of all page groups, in order.

    It keeps no reference to a page group, so a finished group's prompt and pixels are freed even for a slow reader.
    """

    def __init__(
        self, rid: str, parents: tuple[str, ...], sampling: Sampling, version: str, dp_rank: int | None, separator: str
    ) -> None:
        super().__init__(0, rid, parents, sampling, version, dp_rank=dp_rank)
        self.page_groups: list[PageGroupReport] = []
        self._separator = separator
        self._prompt_tokens = 0
        self._cached_by_tier: Counter[str] = Counter()  # the cached prompt tokens, by cache tier
        self._finish_infos: list[FinishInfo] = []
        self._prompt_spans: list[WeightSpan] = []
        self._finished_totals = (0, 0)  # retractions and reasoning tokens of the finished page groups
        # The raw text and the parsed pieces of each output that the client has not read yet.
        self._unread: list[tuple[str, list[Piece]]] = []
        # The answer text so far of the running page group, for its entry in `page_groups`.
        self._group_text: list[str] = []

    @property
    def prompt_tokens(self) -> int:
        return self._prompt_tokens

    def append_group(self, delta: Delta, pages: range) -> RequestOutput:
        """Appends a page group's new output, and returns it as an output of the whole document."""
        group = delta.sample
        if delta.first:
            self._begin_group(group)
        self._unread.append((delta.text, delta.pieces))
        self._group_text += [piece.text for piece in delta.pieces if isinstance(piece, Text)]
        retractions, self.reasoning_tokens = (
            self._finished_totals[0] + group.num_retractions,
            self._finished_totals[1] + group.reasoning_tokens,
        )
        if group.finish_info:
            self._finished_totals = retractions, self.reasoning_tokens
            self._end_group(group, group.finish_info, pages)
        output = self._output(group.weight_version, retractions)
        output.tokens, output.logprobs = delta.tokens, delta.logprobs
        return output

    def final_output(self, reason: FinishReason | None, version: str) -> RequestOutput:
        """Returns the document's final output.

        `reason` says why the document ended early, and is None if every page group ran. In that case the finish reason
        is "length" if any page group reached its token limit, and otherwise the reason of the last page group.
        """
        finish_infos = self._finish_infos
        reasons = [finish_info.reason for finish_info in finish_infos]
        reason = reason or next((each for each in reasons if isinstance(each, ReachedLength)), reasons[-1])
        spans: list[WeightSpan] = []
        for finish_info in finish_infos:
            _append_spans(spans, finish_info.weight_spans, spans[-1].end if spans else 0)
        drafts = [astuple(finish_info.drafts) for finish_info in finish_infos if finish_info.drafts]
        output = self._output(version, self.num_retractions)
        output.finish_info = FinishInfo(
            reason,
            spans or [WeightSpan(version, 0, 0)],
            Timings(*_sums([(0.0, 0.0, 0.0), *(astuple(finish_info.timings) for finish_info in finish_infos)])),
            self._prompt_spans or None,
            DraftCounts(*map(int, _sums(drafts))) if drafts else None,
        )
        return output

    def _begin_group(self, group: Sample) -> None:
        assert group.request is not None
        if self.request is None:
            self.request, self.plan = replace(group.request, mm_items=()), group.plan
        elif self._separator:
            self._unread.append((self._separator, [Text(self._separator)]))
        self._prompt_tokens += group.prompt_tokens
        self._cached_by_tier.update(group.cached_by_tier)

    def _end_group(self, group: Sample, finish_info: FinishInfo, pages: range) -> None:
        self._finish_infos.append(replace(finish_info, timeline=[]))
        _append_spans(self._prompt_spans, finish_info.prefill_spans or [], self._prompt_tokens - group.prompt_tokens)
        text, self._group_text = "".join(self._group_text), []
        outcome = group.outcome
        assert outcome is not None
        self.page_groups.append(
            PageGroupReport(pages[0], pages[-1], text, group.prompt_tokens, group.completion_tokens, outcome)
        )

    def _output(self, version: str, retractions: int) -> RequestOutput:
        cached = self._cached_by_tier.total()
        output = RequestOutput(-1, [], version, cached, retractions)
        if restored := cached - self._cached_by_tier["device"]:
            output.restored = RestoredPrefix("storage" if self._cached_by_tier["storage"] else "host", restored)
        return output

    def _read(self, tokenizer: Tokenizer, tokens: list[int]) -> tuple[str, list[Piece]]:
        unread, self._unread = self._unread, []
        return "".join(text for text, _ in unread), joined(piece for _, pieces in unread for piece in pieces)


def has_run(group: Sample) -> bool:
    """Returns False for a page group that has reported nothing yet, or was aborted before its first token."""
    return bool(group.completion_tokens or (group.finish_info and not isinstance(group.finish_info.reason, Aborted)))


def _append_spans(spans: list[WeightSpan], later: list[WeightSpan], offset: int) -> None:
    """Appends the `later` weight version ranges, shifted by `offset`. Adjacent ranges of one version are merged."""
    for span in later:
        if span.end > span.start:
            start = spans.pop().start if spans and spans[-1].version == span.version else offset + span.start
            spans.append(WeightSpan(span.version, start, offset + span.end))


def _sums(rows: Iterable[tuple[float, ...]]) -> list[float]:
    return [sum(column) for column in zip(*rows, strict=True)]
