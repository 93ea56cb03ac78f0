"""Flattens a `StepPlan` into a backend's `Batch`, and maps the sampler output back to the scheduled requests.

A *logits request* (`LogitsRequest`) asks the backend for the logits at one token of the batch, and says what to sample
or read from them. One scheduled request may have any number of logits requests.
"""

from collections.abc import Sequence
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.backend import NO_TOKEN, AnswerWindows, Batch, CompiledModel, LogitsRequest, PendingSamplerOutput
from headrace.core.cache_group import CacheKind
from headrace.core.info import Limits
from headrace.core.kv_store import KvStore
from headrace.core.sampling import LogprobOptions
from headrace.core.step import DraftToken, FinishedStep, LaunchedStep, ScheduledRequest, StepPlan, StepResult, pages_for
from headrace.runner.multimodal import MultiModalInputBuilder
from headrace.runner.recurrent_inputs import recurrent_inputs

_NO_TOKEN_ERROR: Final = "no token could be chosen: the logits are not finite, or the request rules out every token"


class PageTables:
    """The page table of every batch slot, as the backend reads it. A step writes only the entries that changed."""

    def __init__(self, limits: Limits) -> None:
        groups, batch_slots = len(limits.pools), limits.max_running_requests
        # [groups, batch slots, pages].
        self.array = np.zeros((groups, batch_slots, pages_for(limits.max_request_tokens)), np.int32)
        # For each group and batch slot, the allocation that last used it and how many of its pages are in `array`.
        self._written: dict[tuple[int, int], tuple[int, int]] = {}

    def update(self, scheduled_req: ScheduledRequest, new_pages: list[int]) -> None:
        """Writes the request's new pages to `array`, and appends their flat indexes to `new_pages`."""
        for group, pages in enumerate(scheduled_req.page_tables):
            allocation, num_written = self._written.get(
                (group, scheduled_req.batch_slot), (scheduled_req.allocation, 0)
            )
            # Entries past the computed tokens are written again, because their pages may have been allocated for draft
            # tokens, then freed and replaced.
            num_written = (
                min(num_written, pages_for(scheduled_req.start)) if allocation == scheduled_req.allocation else 0
            )
            if num_written < len(pages):
                self.array[group, scheduled_req.batch_slot, num_written : len(pages)] = pages[num_written:]
                self._written[group, scheduled_req.batch_slot] = (scheduled_req.allocation, len(pages))
                _, batch_slots, width = self.array.shape
                first = (group * batch_slots + scheduled_req.batch_slot) * width
                new_pages += range(first + num_written, first + len(pages))


def lora_slots_of(plan: StepPlan) -> NDArray[np.int32] | None:
    """Returns each request's LoRA slot, or None if no request has an adapter."""
    slots = [scheduled_req.adapter for scheduled_req in plan.scheduled_reqs]
    return np.array(slots, np.int32) if any(slots) else None


def long_rope_of(plan: StepPlan, bounds: list[int]) -> NDArray[np.int32] | None:
    """Returns 1 for each token that uses LongRoPE's long frequencies, or None if no token does."""
    uses_long_rope = [scheduled_req.long_rope for scheduled_req in plan.scheduled_reqs]
    return np.repeat(np.array(uses_long_rope, np.int32), np.diff(bounds)) if any(uses_long_rope) else None


class _PendingStep(Struct):
    """A launched step, which remembers which logits requests belong to which scheduled request.

    Each dict is keyed by a request's index in the plan. `sample_indexes`, `prompt_ranges` and `denoising_ranges` give
    indexes into the batch's logits requests, which are also indexes into the sampler output.
    """

    pending: PendingSamplerOutput
    num_reqs: int
    sample_indexes: dict[int, int]  # the logits request that samples the next token
    prompt_ranges: dict[int, range]  # the logits requests for prompt logprobs
    # The draft tokens, whose logits requests follow the one in `sample_indexes`.
    draft_tokens: dict[int, Sequence[DraftToken]]
    denoising_ranges: dict[int, range]  # the logits requests for the masked positions of a diffusion block

    def result(self) -> StepResult:
        sampler_output = self.pending.wait()
        result = StepResult([[] for _ in range(self.num_reqs)], group_outputs=sampler_output.group_outputs)
        for req_index, logits_indexes in self.prompt_ranges.items():
            if NO_TOKEN in sampler_output.tokens[logits_indexes.start : logits_indexes.stop]:
                result.errors[req_index] = _NO_TOKEN_ERROR
            else:
                result.prompt_logprobs[req_index] = [
                    sampler_output.logprobs[logits_index] for logits_index in logits_indexes
                ]
        for req_index, logits_index in self.sample_indexes.items():
            token = sampler_output.tokens[logits_index]
            if token == NO_TOKEN or req_index in result.errors:
                result.errors[req_index] = _NO_TOKEN_ERROR
                continue
            result.tokens[req_index].append(token)
            if logits_index in sampler_output.logprobs:
                result.logprobs[req_index] = [sampler_output.logprobs[logits_index]]
        # A draft token is accepted if it equals the token that was sampled for its position. The token that was sampled
        # after that draft token is then valid too.
        for req_index, draft_tokens in self.draft_tokens.items():
            sampled = result.tokens[req_index]
            for logits_index, draft in enumerate(draft_tokens, self.sample_indexes[req_index] + 1):
                # `NO_TOKEN` after an accepted draft token is not an error yet. The next step samples that position
                # again and fails then, just as it would without speculative decoding.
                if sampled[-1:] != [draft.token] or sampler_output.tokens[logits_index] == NO_TOKEN:
                    break
                sampled.append(sampler_output.tokens[logits_index])
                if logits_index in sampler_output.logprobs:
                    result.logprobs[req_index].append(sampler_output.logprobs[logits_index])
        for req_index, logits_indexes in self.denoising_ranges.items():
            if NO_TOKEN in (sampled := sampler_output.tokens[logits_indexes.start : logits_indexes.stop]):
                result.errors[req_index] = _NO_TOKEN_ERROR
            else:
                result.tokens[req_index] = sampled
                result.logprobs[req_index] = [
                    sampler_output.logprobs[each] for each in logits_indexes if each in sampler_output.logprobs
                ]
        return result


class ModelRunner:
    """A `StepRunner` over one compiled model.

    `launch` concatenates the tokens of all scheduled requests into one batch, and updates the page tables. It adds a
    logits request for each position that is sampled or needs a logprob, and then starts the forward pass.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        limits: Limits,
        max_in_flight: int = 1,
        multimodal: MultiModalInputBuilder | None = None,
    ) -> None:
        self.max_in_flight: Final = max_in_flight
        self.multimodal: Final = multimodal
        self._compiled = compiled
        self._page_tables = PageTables(limits)
        self._recurrent_group = limits.recurrent_group
        self._answer_windows = [
            (group, pool.window) for group, pool in enumerate(limits.pools) if pool.kind is CacheKind.ANSWER_WINDOW
        ]

    @property
    def pools(self) -> Sequence[KvStore]:
        return self._compiled.pools

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if self.multimodal is None:
            return self._launch(plan, plan.scheduled_reqs)
        # Build the batch before encoding, which may evict the embeddings that the batch needs.
        step = (
            self._launch(plan, list(map(self.multimodal.with_placeholders, plan.scheduled_reqs)))
            if plan.scheduled_reqs
            else FinishedStep(StepResult([]))
        )
        if self.multimodal.encoder_cache:
            self.multimodal.encoder_cache.encode(plan.encoder_inputs)
        return step

    def _launch(self, plan: StepPlan, scheduled_reqs: list[ScheduledRequest]) -> LaunchedStep:
        tokens: list[int] = []
        bounds = [0]
        logits_requests: list[LogitsRequest] = []
        new_pages: list[int] = []
        sample_indexes, prompt_ranges, draft_tokens, denoising_ranges = {}, {}, {}, {}
        for index, scheduled_req in enumerate(scheduled_reqs):
            self._page_tables.update(scheduled_req, new_pages)
            if (prompt_logprobs := scheduled_req.prompt_logprobs) is not None:
                options, first = scheduled_req.logprobs or LogprobOptions(), len(tokens) + prompt_logprobs.first
                prompt_ranges[index] = range(len(logits_requests), len(logits_requests) + len(prompt_logprobs.targets))
                logits_requests += [
                    LogitsRequest(at, target, options) for at, target in enumerate(prompt_logprobs.targets, first)
                ]
            tokens += scheduled_req.tokens
            if scheduled_req.sampler is not None:
                sample_indexes[index] = len(logits_requests)
                logits_requests.append(
                    LogitsRequest(len(tokens) - 1, scheduled_req.sampler, scheduled_req.logprobs, scheduled_req.edits)
                )
                for draft in scheduled_req.draft_tokens:
                    draft_tokens[index] = scheduled_req.draft_tokens
                    logits_requests.append(
                        LogitsRequest(len(tokens), scheduled_req.sampler, scheduled_req.logprobs, draft.edits)
                    )
                    tokens.append(draft.token)
            elif (denoising := scheduled_req.denoising) is not None:
                denoising_ranges[index] = range(
                    len(logits_requests), len(logits_requests) + len(denoising.masked_positions)
                )
                for masked in denoising.masked_positions:
                    logits_requests.append(
                        LogitsRequest(
                            bounds[-1] + masked.index, denoising.sampler, scheduled_req.logprobs, masked.edits
                        )
                    )
            bounds.append(len(tokens))
        batch = Batch(
            tokens=np.array(tokens, np.int32),
            query_start_loc=np.array(bounds, np.int32),
            start_positions=np.array([scheduled_req.start for scheduled_req in plan.scheduled_reqs], np.int32),
            batch_slots=np.array([scheduled_req.batch_slot for scheduled_req in plan.scheduled_reqs], np.int32),
            page_tables=self._page_tables.array,
            logits_requests=logits_requests,
            new_pages=new_pages,
            adapters=lora_slots_of(plan),
            group_inputs={**plan.group_inputs},
            long_rope=long_rope_of(plan, bounds),
        )
        for group, window in self._answer_windows:
            starts = np.array([scheduled_req.answer_start for scheduled_req in scheduled_reqs], np.int32)
            batch.group_inputs[group] = AnswerWindows(window, starts)
        if self._recurrent_group is not None:
            batch.group_inputs[self._recurrent_group] = recurrent_inputs(scheduled_reqs, self._recurrent_group)
        if self.multimodal:
            self.multimodal.fill(batch, scheduled_reqs)
        return _PendingStep(
            self._compiled.launch(batch),
            len(plan.scheduled_reqs),
            sample_indexes,
            prompt_ranges,
            draft_tokens,
            denoising_ranges,
        )
