"""The base class of the prefill and decode KV connectors."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec

from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.core.step import StepRunner
from headrace.features.disaggregation.kv_transfer import KvTransfer
from headrace.features.disaggregation.peer_messages import MAX_CAUSE_LENGTH, Cause
from headrace.features.disaggregation.transport_events import Transport, TransportEvent
from headrace.features.disaggregation.weights import ServedWeights
from headrace.scheduler.plugin import KvConnector, Lifecycle, QueueGate, RequestObserver
from headrace.scheduler.scheduler import Scheduler


def cause_of(reason: Aborted) -> Cause:
    """Converts an abort reason to the form that is sent to the other worker."""
    # A message may quote a client's text, which need not be valid Unicode.
    return Cause(reason.message.encode(errors="replace").decode()[:MAX_CAUSE_LENGTH], reason.status)


def ended_by(worker: str, cause: Cause) -> Aborted:
    """Returns the reason to abort a request whose peer request ended on the other worker with `cause`."""
    return Aborted(f"The request ended on its {worker} worker: {cause.message}", cause.status)


def _hash(value: object) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=16).digest()


class PdConnector(KvConnector, QueueGate, RequestObserver, Lifecycle, ABC):
    """What the prefill and decode connectors share: the transport's lifecycle, its events and request hashes.

    A connector refers to requests by serial number. The scheduler calls `on_finish` for every request that finishes or
    is aborted, and that is where a connector forgets the request.
    """

    def __init__(self, scheduler: Scheduler, transport: Transport, weights: ServedWeights) -> None:
        self._lists = scheduler.lists
        self._scheduler = scheduler
        self._transport = transport
        self._kv_transfer = KvTransfer(scheduler.config.limits.pools, transport.page_bytes)
        self._totals = scheduler.stats.totals
        self._weights = weights
        self._last_prompt: list[int] = []
        self._last_prompt_hash = b""

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        self._transport.start(wake)
        return runner

    def stop(self) -> None:
        self._transport.close()

    def advance(self) -> None:
        for event in self._transport.take_events():
            self._handle(event)

    @abstractmethod
    def _handle(self, event: TransportEvent) -> None:
        """Handles one transport event.

        The other worker may send any message at any time. A wrong message must harm only that worker's requests.
        """

    def _request_hash(self, req: Request) -> bytes:
        """Hashes the prompt and the adapter, which must be the same in a request and its copy on the other worker.

        An adapter is hashed by its weights, because one name may mean a different adapter on each worker.
        """
        # The samples of one prompt arrive together and share this list, so the prompt is hashed only once.
        if req.tokens is not self._last_prompt:
            self._last_prompt, self._last_prompt_hash = req.tokens, _hash(req.tokens)
        return _hash((self._last_prompt_hash, self._weights.adapter(req.params.adapter)))

    def _abort(self, serial: int, reason: Aborted) -> None:
        req = self._lists.require(serial)
        self._lists.of(req).abort_one(req, reason)

    def _count_failure(self, reason: Aborted, pulled: bool) -> None:
        """Counts an aborted request in the metrics, unless the abort has no error status.

        `pulled` says whether the decode worker had already asked for the KV with a `Pull`. If so, the abort counts as a
        transfer failure, and otherwise as a bootstrap failure.
        """
        if reason.status is None:
            return
        if pulled:
            self._totals.transfer_failures += 1
        else:
            self._totals.bootstrap_failures += 1
