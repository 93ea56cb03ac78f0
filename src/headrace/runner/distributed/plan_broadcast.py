"""What the other ranks need to know of a plan: its shape and its pages, and none of its text."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.sampling import Sampler
from headrace.core.step import (
    DenoisingStep,
    DraftToken,
    MaskedPosition,
    PromptScoring,
    ScheduledRequest,
    StepPlan,
    pages_for,
)

_GREEDY: Final = Sampler()


class Outline(Struct, array_like=True, gc=False):
    """Every token is 0, and each page table lacks the first `kept` pages, which its row has had before."""

    scheduled_req: ScheduledRequest
    kept: int


class Outliner:
    """Rank 0's side. Whole page tables would make a step's message grow with its requests' lengths."""

    def __init__(self) -> None:
        self._sent: dict[int, tuple[int, int]] = {}  # row -> (lease, pages)

    def outline(self, scheduled_req: ScheduledRequest) -> Outline:
        allocation, sent = self._sent.get(scheduled_req.batch_slot, (scheduled_req.allocation, 0))
        # Pages past the computed tokens may have been lent for guesses, and since exchanged.
        kept = min(sent, pages_for(scheduled_req.start)) if allocation == scheduled_req.allocation else 0
        self._sent[scheduled_req.batch_slot] = scheduled_req.allocation, min(map(len, scheduled_req.page_tables))
        scoring, filling = scheduled_req.scoring, scheduled_req.filling
        blank = replace(
            scheduled_req,
            tokens=[0] * len(scheduled_req.tokens),
            page_tables=tuple(pages[kept:] for pages in scheduled_req.page_tables),
            sampler=scheduled_req.sampler and _GREEDY,
            logprobs=None,
            edits=None,
            scoring=scoring and PromptScoring(scoring.first, [0] * len(scoring.targets)),
            draft_tokens=[DraftToken(0, None)] * len(scheduled_req.draft_tokens),
            filling=filling
            and DenoisingStep(_GREEDY, [MaskedPosition(each.index, None) for each in filling.masked_positions]),
        )
        return Outline(blank, kept)


class Planner:
    """Another rank's side."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[list[int], ...]] = {}  # by row

    def plan(self, outlines: list[Outline]) -> StepPlan:
        for outline in outlines:
            scheduled_req = outline.scheduled_req
            if outline.kept:
                for pages, new in zip(self._tables[scheduled_req.batch_slot], scheduled_req.page_tables, strict=True):
                    pages[outline.kept :] = new
                scheduled_req.page_tables = self._tables[scheduled_req.batch_slot]
            self._tables[scheduled_req.batch_slot] = scheduled_req.page_tables
        return StepPlan([outline.scheduled_req for outline in outlines], "")
