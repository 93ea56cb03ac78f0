"""Tracks which weight version computed each slot of the KV cache."""

from collections import defaultdict
from itertools import chain, groupby, islice

from headrace.core.messages import WeightSpan
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, StepPlan, StepResult
from headrace.kv_cache.group_manager import allocation_of
from headrace.scheduler.plugin import RequestObserver, StepObserver


class KvVersions(RequestObserver, StepObserver):
    """Records the weight version of each KV slot, and reports the versions that computed each prompt.

    A prompt's KV may come from the prefix cache, where another request computed it with earlier weights. That is why
    the version is kept for each slot, and not for each request.
    """

    def __init__(self) -> None:
        self._pages: defaultdict[int, list[str]] = defaultdict(lambda: [""] * PAGE_TOKENS)

    def before_commit(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        for scheduled_req in plan.scheduled_reqs:
            pages = scheduled_req.page_tables[0]
            end = scheduled_req.start + len(scheduled_req.tokens) + len(scheduled_req.draft_tokens)
            for position in range(scheduled_req.start, end):
                self._pages[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = plan.weight_version

    def on_prefill_done(self, req: Request) -> None:
        req.prefill_spans = self._spans(allocation_of(req).pages, req.prompt_length)

    def adopt(self, pages: list[int], spans: list[WeightSpan]) -> None:
        """Records the weight versions of KV in `pages` that a prefill worker computed and sent."""
        for span in spans:
            for position in range(span.start, span.end):
                self._pages[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = span.version

    def _spans(self, pages: list[int], length: int) -> list[WeightSpan]:
        """Returns the runs of equal versions among the first `length` slots of `pages`."""
        versions = chain.from_iterable(self._pages[page] for page in pages)
        spans, start = [], 0
        for version, run in groupby(islice(versions, length)):
            end = start + len(list(run))
            spans.append(WeightSpan(version, start, end))
            start = end
        return spans
