"""Plugins for models that cannot compute just any chunk of a prompt at once."""

from collections.abc import Callable, Sequence

from headrace.core.images import Picture, overlapping
from headrace.core.request import Request
from headrace.core.step import StepPlan
from headrace.scheduler.memory import Memory
from headrace.scheduler.plugin import Plugin

HasEncoded = Callable[[Sequence[Picture], int], bool]  # whether the runner has their rows, from this epoch of the cache


class WholePrompts(Plugin):
    """One that does not fit the rest of a step opens the next."""

    def chunk_size(self, req: Request, most: int, plan: StepPlan) -> int:
        return most if most >= len(req.tokens) else 0


class EncodedPictures(Plugin):
    """A chunk sits out until all that it shows is encoded. Pictures under a prefix hit never are."""

    def __init__(self, memory: Memory, has_encoded: HasEncoded) -> None:
        self._memory = memory
        self._has_encoded = has_encoded

    def chunk_size(self, req: Request, most: int, plan: StepPlan) -> int:
        shown = overlapping(req.spec.pictures, req.scheduled, req.scheduled + most)
        if not shown or self._has_encoded(shown, self._memory.cache.epoch):
            return most
        plan.encode = shown
        return 0
