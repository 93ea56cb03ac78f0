"""Plugins that restrict chunked prefill, for models that cannot compute an arbitrary chunk."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from headrace.core.messages import Aborted
from headrace.core.multimodal import EncodingError, MultiModalItem, overlapping
from headrace.core.request import Request
from headrace.core.step import StepPlan
from headrace.scheduler.plugin import ChunkLimit, StepObserver
from headrace.scheduler.scheduler import Scheduler

# A function that returns whether the runner's encoder cache holds the embeddings of some multimodal items. Its second
# argument is `KvCacheManager.epoch`, and embeddings from an earlier epoch do not count. It raises `EncodingError` if
# encoding one of the items has just failed.
HasEncoded = Callable[[Sequence[MultiModalItem], int], bool]


class WholePrompts(ChunkLimit):
    """Disables chunked prefill. A prompt that does not fit the rest of a step's budget starts the next step."""

    def limit_chunk(self, req: Request, max_tokens: int, plan: StepPlan) -> int:
        return max_tokens if max_tokens >= len(req.tokens) else 0


class WholeImages(ChunkLimit):
    """Ends a prefill chunk before an image that it would cut, for a model whose image tokens attend to later ones.

    A chunk may still begin inside an image, after a prefix cache hit. The cached tokens were computed together with the
    rest of that same image, because their pseudo-token is a hash of all of it.
    """

    def limit_chunk(self, req: Request, max_tokens: int, plan: StepPlan) -> int:
        end = req.scheduled + max_tokens
        cut = next((mm_item for mm_item in req.params.mm_items if mm_item.start < end < mm_item.end), None)
        return max(cut.start - req.scheduled, 0) if cut else max_tokens


class EncoderScheduling(ChunkLimit, StepObserver):
    """Delays a prefill chunk until its images are encoded. Images within a prefix cache hit are never encoded."""

    def __init__(self, scheduler: Scheduler, has_encoded: HasEncoded) -> None:
        self._scheduler = scheduler
        self._has_encoded = has_encoded
        # The serial of the request that the last plan delayed, and the items that it is waiting for.
        self._awaited: tuple[int, list[MultiModalItem]] | None = None

    def before_plan(self) -> None:
        """Fails the request whose image could not be encoded. The step and its other requests are unaffected."""
        if self._awaited is None:
            return
        (serial, mm_items), self._awaited = self._awaited, None
        lists = self._scheduler.lists
        try:
            self._has_encoded(mm_items, self._scheduler.kv_cache.epoch)
        except EncodingError as error:
            if req := lists.find(serial):
                lists.of(req).abort_one(req, Aborted(f"Encoding an image failed: {error}", 500))

    def limit_chunk(self, req: Request, max_tokens: int, plan: StepPlan) -> int:
        mm_items = overlapping(req.params.mm_items, req.scheduled, req.scheduled + max_tokens)
        # An `EncodingError` here is left over from another request with the same image. This request then has the image
        # encoded again.
        with suppress(EncodingError):
            if not mm_items or self._has_encoded(mm_items, self._scheduler.kv_cache.epoch):
                return max_tokens
        plan.encoder_inputs, self._awaited = mm_items, (req.serial, mm_items)
        return 0
