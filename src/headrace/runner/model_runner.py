"""Flattens each plan into a batch, and sorts the readings back into its segments."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import NO_TOKEN, AnswerWindows, Batch, LogitsRequest, PendingSamplerOutput, Program
from headrace.core.info import Limits
from headrace.core.kv_store import KvStore
from headrace.core.sampling import LogprobOptions
from headrace.core.step import DraftToken, FinishedStep, LaunchedStep, ScheduledRequest, StepPlan, StepResult, pages_for
from headrace.runner.multimodal import Images

_NO_TOKEN_ERROR: Final = "no token could be chosen: the logits are not finite, or the request rules out every token"


class PageTables:
    """The backend's copy of every row's pages. A step writes only what is new."""

    def __init__(self, limits: Limits) -> None:
        groups, rows = 2 if limits.window or limits.max_device_tokens else 1, limits.max_running_requests
        self.array = np.zeros((groups, rows, pages_for(limits.max_request_tokens)), np.int32)
        self._written: dict[tuple[int, int], tuple[int, int]] = {}  # (group, row) -> (lease, pages)

    def update(self, scheduled_req: ScheduledRequest, new_pages: list[int]) -> None:
        for group, pages in enumerate(scheduled_req.page_tables):
            allocation, known = self._written.get((group, scheduled_req.batch_slot), (scheduled_req.allocation, 0))
            # Pages past the computed tokens may have been lent for guesses, and since exchanged.
            known = min(known, pages_for(scheduled_req.start)) if allocation == scheduled_req.allocation else 0
            if known < len(pages):
                self.array[group, scheduled_req.batch_slot, known : len(pages)] = pages[known:]
                self._written[group, scheduled_req.batch_slot] = (scheduled_req.allocation, len(pages))
                _, rows, width = self.array.shape
                first = (group * rows + scheduled_req.batch_slot) * width
                new_pages += range(first + known, first + len(pages))


def adapters_of(plan: StepPlan) -> NDArray[np.int32] | None:
    slots = [scheduled_req.adapter for scheduled_req in plan.scheduled_reqs]
    return np.array(slots, np.int32) if any(slots) else None


def long_rope_of(plan: StepPlan, bounds: list[int]) -> NDArray[np.int32] | None:
    flags = [scheduled_req.long_rope for scheduled_req in plan.scheduled_reqs]
    return np.repeat(np.array(flags, np.int32), np.diff(bounds)) if any(flags) else None


class _Step(Struct):
    pending: PendingSamplerOutput
    scheduled_reqs: int
    draws: dict[int, int]  # segment -> its readout
    scorings: dict[int, range]  # segment -> its readouts
    draft_tokens: dict[int, Sequence[DraftToken]]  # by segment; their readouts follow its draw's
    fillings: dict[int, range]  # segment -> its readouts

    def result(self) -> StepResult:
        sampler_output = self.pending.wait()
        result = StepResult([[] for _ in range(self.scheduled_reqs)], misses=sampler_output.misses)
        for scheduled_req, logits_requests in self.scorings.items():
            if NO_TOKEN in sampler_output.tokens[logits_requests.start : logits_requests.stop]:
                result.errors[scheduled_req] = _NO_TOKEN_ERROR
            else:
                result.prompt_logprobs[scheduled_req] = [
                    sampler_output.logprobs[logits_request] for logits_request in logits_requests
                ]
        for scheduled_req, logits_request in self.draws.items():
            token = sampler_output.tokens[logits_request]
            if token == NO_TOKEN or scheduled_req in result.errors:
                result.errors[scheduled_req] = _NO_TOKEN_ERROR
                continue
            result.tokens[scheduled_req].append(token)
            if logits_request in sampler_output.logprobs:
                result.logprobs[scheduled_req] = [sampler_output.logprobs[logits_request]]
        for scheduled_req, draft_tokens in self.draft_tokens.items():
            drawn = result.tokens[scheduled_req]
            for logits_request, guess in enumerate(draft_tokens, self.draws[scheduled_req] + 1):
                # A draw that fails after a right guess fails again in the next step, as it would with no guess.
                if drawn[-1:] != [guess.token] or sampler_output.tokens[logits_request] == NO_TOKEN:
                    break
                drawn.append(sampler_output.tokens[logits_request])
                if logits_request in sampler_output.logprobs:
                    result.logprobs[scheduled_req].append(sampler_output.logprobs[logits_request])
        for scheduled_req, logits_requests in self.fillings.items():
            if NO_TOKEN in (drawn := sampler_output.tokens[logits_requests.start : logits_requests.stop]):
                result.errors[scheduled_req] = _NO_TOKEN_ERROR
            else:
                result.tokens[scheduled_req] = drawn
                result.logprobs[scheduled_req] = [
                    sampler_output.logprobs[each] for each in logits_requests if each in sampler_output.logprobs
                ]
        return result


class ModelRunner:
    """A `StepRunner` over one compiled model."""

    def __init__(self, program: Program, limits: Limits, max_in_flight: int = 1, images: Images | None = None) -> None:
        self.max_in_flight: Final = max_in_flight
        self.images: Final = images
        self._program = program
        self._page_tables = PageTables(limits)
        self._answer_window = limits.answer_window

    @property
    def pools(self) -> list[KvStore]:
        program = self._program
        return [pool for pool in (program.kv, program.window_kv, program.device_kv) if pool is not None]

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if self.images is None:
            return self._launch(plan, plan.scheduled_reqs)
        # The segments come first, because encoding may evict their rows.
        step = (
            self._launch(plan, list(map(self.images.plain, plan.scheduled_reqs)))
            if plan.scheduled_reqs
            else FinishedStep(StepResult([]))
        )
        self.images.mm_items.work(plan.encode)
        return step

    def _launch(self, plan: StepPlan, scheduled_reqs: list[ScheduledRequest]) -> LaunchedStep:
        tokens: list[int] = []
        bounds = [0]
        logits_requests: list[LogitsRequest] = []
        new_pages: list[int] = []
        draws, scorings, draft_tokens, fillings = {}, {}, {}, {}
        for index, scheduled_req in enumerate(scheduled_reqs):
            self._page_tables.update(scheduled_req, new_pages)
            if (scoring := scheduled_req.scoring) is not None:
                options, first = scheduled_req.logprobs or LogprobOptions(), len(tokens) + scoring.first
                scorings[index] = range(len(logits_requests), len(logits_requests) + len(scoring.targets))
                logits_requests += [
                    LogitsRequest(at, target, options) for at, target in enumerate(scoring.targets, first)
                ]
            tokens += scheduled_req.tokens
            if scheduled_req.sampler is not None:
                draws[index] = len(logits_requests)
                logits_requests.append(
                    LogitsRequest(len(tokens) - 1, scheduled_req.sampler, scheduled_req.logprobs, scheduled_req.edits)
                )
                for guess in scheduled_req.draft_tokens:
                    draft_tokens[index] = scheduled_req.draft_tokens
                    logits_requests.append(
                        LogitsRequest(len(tokens), scheduled_req.sampler, scheduled_req.logprobs, guess.edits)
                    )
                    tokens.append(guess.token)
            elif (filling := scheduled_req.filling) is not None:
                fillings[index] = range(len(logits_requests), len(logits_requests) + len(filling.masked_positions))
                for blank in filling.masked_positions:
                    logits_requests.append(
                        LogitsRequest(bounds[-1] + blank.index, filling.sampler, scheduled_req.logprobs, blank.edits)
                    )
            bounds.append(len(tokens))
        batch = Batch(
            tokens=np.array(tokens, np.int32),
            bounds=np.array(bounds, np.int32),
            starts=np.array([scheduled_req.start for scheduled_req in plan.scheduled_reqs], np.int32),
            rows=np.array([scheduled_req.batch_slot for scheduled_req in plan.scheduled_reqs], np.int32),
            page_tables=self._page_tables.array,
            logits_requests=logits_requests,
            new_pages=new_pages,
            adapters=adapters_of(plan),
            buffered=plan.buffered,
            long_rope=long_rope_of(plan, bounds),
        )
        if self._answer_window:
            starts = np.array([scheduled_req.answer_start for scheduled_req in scheduled_reqs], np.int32)
            batch.answers = AnswerWindows(self._answer_window, starts)
        if self.images:
            self.images.fill(batch, scheduled_reqs)
        return _Step(self._program.launch(batch), len(plan.scheduled_reqs), draws, scorings, draft_tokens, fillings)
