"""Tracks which weight version computed each slot of the KV cache."""

from collections import defaultdict
from itertools import chain, groupby, islice

from headrace.core.messages import WeightSpan
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, StepPlan, StepResult
from headrace.kv_cache.group_manager import allocation_of
from headrace.scheduler.plugin import RequestObserver, StepObserver


class KvVersions(RequestObserver, StepObserver):
    """Labels KV slots, not requests, so the version is also right for requests that share or later hit a prefix."""

    def __init__(self) -> None:
        self._pages: defaultdict[int, list[str]] = defaultdict(lambda: [""] * PAGE_TOKENS)

    def before_commit(self, plan: StepPlan, result: StepResult) -> None:
        for scheduled_req in plan.scheduled_reqs:
            pages = scheduled_req.page_tables[0]
            for position in range(
                scheduled_req.start, scheduled_req.start + len(scheduled_req.tokens) + len(scheduled_req.draft_tokens)
            ):
                self._pages[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = plan.weight_version

    def on_prefill_done(self, req: Request) -> None:
        req.prefill_spans = self._spans(allocation_of(req).pages, req.prompt_length)

    def adopt(self, pages: list[int], spans: list[WeightSpan]) -> None:
        """Labels KV that another worker computed."""
        for span in spans:
            for position in range(span.start, span.end):
                self._pages[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = span.version

    def _spans(self, pages: list[int], length: int) -> list[WeightSpan]:
        spans, start = [], 0
        for version, run in groupby(islice(chain.from_iterable(self._pages[page] for page in pages), length)):
            spans.append(WeightSpan(version, start, start := start + len(list(run))))
        return spans
