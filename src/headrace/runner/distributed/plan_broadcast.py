"""Reduces a `StepPlan` to what the other ranks need: its shapes and KV pages, without tokens or sampling settings."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.sampling import Sampler
from headrace.core.step import (
    DenoisingStep,
    DraftToken,
    MaskedPosition,
    PromptLogprobsRequest,
    ScheduledRequest,
    StepPlan,
    pages_for,
)

_GREEDY: Final = Sampler()


class StrippedRequest(Struct, array_like=True, gc=False):
    """A scheduled request with only what shapes the forward pass.

    Its token ids are all 0, its sampler is greedy, and it has no pixels, logit edits or logprob options. Only rank 0
    embeds inputs and samples, so the other ranks need none of those. Its page tables omit their first `known_pages`
    pages, which were sent in earlier steps.
    """

    scheduled_req: ScheduledRequest
    known_pages: int


class PlanEncoder:
    """Runs on rank 0. Sends only new pages, so that a step's message does not grow with the requests' lengths."""

    def __init__(self) -> None:
        self._sent: dict[int, tuple[int, int]] = {}  # each batch slot's allocation, and how many pages were sent

    def strip(self, scheduled_req: ScheduledRequest) -> StrippedRequest:
        allocation, sent = self._sent.get(scheduled_req.batch_slot, (scheduled_req.allocation, 0))
        # The other ranks already have the pages that were sent for this allocation. Those past the computed tokens are
        # sent again, because they may have been allocated for draft tokens, then freed and replaced.
        known_pages = min(sent, pages_for(scheduled_req.start)) if allocation == scheduled_req.allocation else 0
        self._sent[scheduled_req.batch_slot] = scheduled_req.allocation, len(scheduled_req.page_tables[0])
        prompt_logprobs, denoising = scheduled_req.prompt_logprobs, scheduled_req.denoising
        stripped = replace(
            scheduled_req,
            tokens=[0] * len(scheduled_req.tokens),
            page_tables=tuple(pages[known_pages:] for pages in scheduled_req.page_tables),
            sampler=scheduled_req.sampler and _GREEDY,
            logprobs=None,
            edits=None,
            prompt_logprobs=prompt_logprobs
            and PromptLogprobsRequest(prompt_logprobs.first, [0] * len(prompt_logprobs.targets)),
            draft_tokens=[DraftToken(0, None)] * len(scheduled_req.draft_tokens),
            mm_items=[replace(mm_item, pixels=b"") for mm_item in scheduled_req.mm_items],
            denoising=denoising
            and DenoisingStep(_GREEDY, [MaskedPosition(each.index, None) for each in denoising.masked_positions]),
        )
        return StrippedRequest(stripped, known_pages)


class PlanDecoder:
    """Runs on every other rank, and rebuilds each plan with whole page tables."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[list[int], ...]] = {}  # the page tables of each batch slot

    def plan(self, outlines: list[StrippedRequest]) -> StepPlan:
        for stripped in outlines:
            scheduled_req = stripped.scheduled_req
            if stripped.known_pages:
                for pages, new in zip(self._tables[scheduled_req.batch_slot], scheduled_req.page_tables, strict=True):
                    pages[stripped.known_pages :] = new
                scheduled_req.page_tables = self._tables[scheduled_req.batch_slot]
            self._tables[scheduled_req.batch_slot] = scheduled_req.page_tables
        return StepPlan([stripped.scheduled_req for stripped in outlines], "")
