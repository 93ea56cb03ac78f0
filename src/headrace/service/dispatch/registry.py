"""The table of live API calls. Aborts, engine outputs, reports and a drain all use it to find a call."""

from typing import Final

from msgspec import Struct

from headrace.core.messages import AbortReq
from headrace.service.dispatch.ids import IdRegistry
from headrace.service.dispatch.pending import PendingCall
from headrace.service.inputs.image_memory import ImageReservation
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample

# The engine holds its lock while it handles a message, so a larger call is sent and aborted in several messages.
REQUESTS_PER_MESSAGE: Final = 256


class SentSample(Struct, frozen=True, gc=False):
    generation: Generation
    sample: Sample


class CallRegistry:
    """Holds the pending calls, which are still being prepared, and the samples that were sent to an engine.

    A call enters the registry with `open`. It leaves with `discard` if it turns out to be invalid, and otherwise with
    `finish`. Its ids and its image memory stay reserved for that whole time. A large call is sent in several messages,
    and until the last of them it has entries in both `pending` and `sent`.
    """

    def __init__(self) -> None:
        self.ids = IdRegistry()
        self.pending: dict[str, PendingCall] = {}  # the calls not yet fully sent, by first id, oldest first
        self.sent: dict[int, SentSample] = {}  # the unfinished samples in an engine, by serial number
        # Calls that are too large to abort in one message, each with the aborts that have matched it.
        self.large: dict[Generation, set[AbortReq]] = {}
        self._images: dict[Generation, ImageReservation] = {}

    @property
    def is_idle(self) -> bool:
        return not self.pending and not self.sent

    def open(self, pending: PendingCall) -> None:
        """Registers a call, so that aborts reach it, and a drain or an unload of its adapter waits for it."""
        self.ids.claim(pending.ids.all_ids)
        self.pending[pending.ids.all_ids[0]] = pending
        for adapter in filter(None, set(pending.adapters)):
            adapter.enter(pending)

    def discard(self, pending: PendingCall) -> None:
        """Forgets a call that turned out to be invalid. It is neither logged nor counted."""
        self.end_pending(pending)
        self.ids.release(pending.ids.all_ids)
        if pending.images:
            pending.images.release()

    def begin_sending(self, pending: PendingCall, generation: Generation) -> None:
        """Hands the call's image memory over to `generation`, and notes whether the call is large."""
        pending.on_aborted = None
        if pending.images:
            self._images[generation] = pending.images
        if pending.ids.num_samples > REQUESTS_PER_MESSAGE:
            self.large[generation] = set()

    def end_pending(self, pending: PendingCall) -> None:
        """Removes a call from `pending`, once none of its samples is left to build.

        The call stops counting as a user of its LoRA adapters, because each sample that was sent now counts as one.
        """
        pending.on_aborted = None
        del self.pending[pending.ids.all_ids[0]]
        for adapter in filter(None, set(pending.adapters)):
            adapter.leave(pending)

    def finish(self, generation: Generation) -> None:
        """Forgets a call whose samples have all finished."""
        self.large.pop(generation, None)
        self.ids.release(generation.all_ids)
        if images := self._images.pop(generation, None):
            images.release()
