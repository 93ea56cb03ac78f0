"""An API call that is registered but not yet sent to an engine: its ids, and the aborts that have reached it."""

import time
from collections.abc import Callable, Iterable

from msgspec import Struct

from headrace.core.messages import Aborted, AbortReq, ChainLink
from headrace.service.dispatch.ids import CallIds
from headrace.service.dispatch.placement import Assignment
from headrace.service.inputs.image_memory import ImageReservation
from headrace.service.protocol.adapter import LoadedAdapter
from headrace.service.protocol.sampling import Sampling


class AbortRecord(Struct, frozen=True, gc=False):
    reason: Aborted
    weight_version: str
    aborted_at: float


class PendingCall:
    """Stands in for a call's samples until they are built, which happens as they are sent.

    An abort is only recorded here. The dispatcher then finishes the aborted samples in place of sending them.
    """

    def __init__(
        self,
        ids: CallIds,
        samplings: list[Sampling],
        adapters: list[LoadedAdapter | None],
        assignments: list[Assignment],
        link: ChainLink | None = None,
    ) -> None:
        self.ids = ids
        self.samplings = samplings  # each prompt's sampling parameters
        self.adapters = adapters  # each prompt's LoRA adapter
        self.assignments = assignments  # each sample's replica and peer request
        self.link = link  # the call's position in its document's chain, if the call is one page group of a document
        self.arrived_at = time.monotonic()
        self.images: ImageReservation | None = None
        # A callback that runs once, when every sample has been aborted.
        self.on_aborted: Callable[[], object] | None = None
        self.num_built = 0  # The samples before this index have been built.
        self._call_abort: AbortRecord | None = None
        self._aborts: dict[int, AbortRecord] = {}  # the aborts of single samples, by sample index

    @property
    def is_aborted(self) -> bool:
        return self._call_abort is not None or len(self._aborts) == self.ids.num_samples

    def abort(self, abort: AbortReq, weight_version: str) -> None:
        """Records `abort` for the samples that it matches. A sample keeps its first abort."""
        if self.is_aborted:
            return
        record = AbortRecord(abort.reason, weight_version, time.monotonic())
        if self.ids.matches_all(abort):
            self._call_abort = record
        else:
            for index in self.ids.matching(abort):
                self._aborts.setdefault(index, record)
        if self.is_aborted and self.on_aborted:
            self.on_aborted()

    def abort_of(self, index: int) -> AbortRecord | None:
        return self._aborts.get(index, self._call_abort)

    def waiting(self, indexes: Iterable[int]) -> list[int]:
        """Returns those of the sample `indexes` that are still to be sent."""
        if self.is_aborted:
            return []
        return [index for index in indexes if index >= self.num_built and index not in self._aborts]
