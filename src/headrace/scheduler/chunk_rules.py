"""Plugins for models that cannot compute just any chunk of a prompt at once."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from headrace.core.messages import Aborted
from headrace.core.multimodal import EncodingError, MultiModalItem, overlapping
from headrace.core.request import Request
from headrace.core.step import StepPlan
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.scheduler import Scheduler

# Whether the runner has their rows, from this epoch of the cache. Raises `EncodingError` if one has just failed.
HasEncoded = Callable[[Sequence[MultiModalItem], int], bool]


class WholePrompts(Plugin):
    """One that does not fit the rest of a step opens the next."""

    def chunk_size(self, req: Request, most: int, plan: StepPlan) -> int:
        return most if most >= len(req.tokens) else 0


class EncoderScheduling(Plugin):
    """A chunk sits out until all that it shows is encoded. Pictures under a prefix hit never are."""

    def __init__(self, scheduler: Scheduler, has_encoded: HasEncoded) -> None:
        self._scheduler = scheduler
        self._has_encoded = has_encoded
        self._awaited: tuple[int, list[MultiModalItem]] | None = None  # the serial that last sat out, and for what

    def planning(self) -> None:
        """A picture that could not be encoded fails its own request, and no step."""
        if self._awaited is None:
            return
        (serial, shown), self._awaited = self._awaited, None
        lists = self._scheduler.lists
        try:
            self._has_encoded(shown, self._scheduler.memory.cache.epoch)
        except EncodingError as error:
            if req := lists.find(serial):
                lists.of(req).abort_one(req, Aborted(f"Encoding an image failed: {error}", 500))

    def chunk_size(self, req: Request, most: int, plan: StepPlan) -> int:
        shown = overlapping(req.spec.mm_items, req.scheduled, req.scheduled + most)
        with suppress(EncodingError):  # that attempt was not this request's, which gets one of its own
            if not shown or self._has_encoded(shown, self._scheduler.memory.cache.epoch):
                return most
        plan.encode, self._awaited = shown, (req.serial, shown)
        return 0
