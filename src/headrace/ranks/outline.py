"""What the other ranks need to know of a plan: its shape and its pages, and none of its text."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.sampling import Sampler
from headrace.core.step import Blank, Filling, Guess, Scoring, Segment, StepPlan, pages_for

_GREEDY: Final = Sampler()


class Outline(Struct, array_like=True, gc=False):
    """Every token is 0, and each page table lacks the first `kept` pages, which its row has had before."""

    segment: Segment
    kept: int


class Outliner:
    """Rank 0's side. Whole page tables would make a step's message grow with its requests' lengths."""

    def __init__(self) -> None:
        self._sent: dict[int, tuple[int, int]] = {}  # row -> (lease, pages)

    def outline(self, segment: Segment) -> Outline:
        lease, sent = self._sent.get(segment.row, (segment.lease, 0))
        # Pages past the computed tokens may have been lent for guesses, and since exchanged.
        kept = min(sent, pages_for(segment.start)) if lease == segment.lease else 0
        self._sent[segment.row] = segment.lease, min(map(len, segment.page_tables))
        scoring, filling = segment.scoring, segment.filling
        blank = replace(
            segment,
            tokens=[0] * len(segment.tokens),
            page_tables=tuple(pages[kept:] for pages in segment.page_tables),
            sampler=segment.sampler and _GREEDY,
            logprobs=None,
            edits=None,
            scoring=scoring and Scoring(scoring.first, [0] * len(scoring.targets)),
            guesses=[Guess(0, None)] * len(segment.guesses),
            filling=filling and Filling(_GREEDY, [Blank(each.index, None) for each in filling.blanks]),
        )
        return Outline(blank, kept)


class Planner:
    """Another rank's side."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[list[int], ...]] = {}  # by row

    def plan(self, outlines: list[Outline]) -> StepPlan:
        for outline in outlines:
            segment = outline.segment
            if outline.kept:
                for pages, new in zip(self._tables[segment.row], segment.page_tables, strict=True):
                    pages[outline.kept :] = new
                segment.page_tables = self._tables[segment.row]
            self._tables[segment.row] = segment.page_tables
        return StepPlan([outline.segment for outline in outlines], "")
