"""What the two sides have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec

from headrace.core.messages import Aborted
from headrace.core.request import Request
from headrace.core.step import StepRunner
from headrace.features.disaggregation.kv_transfer import KvTransfer
from headrace.features.disaggregation.peer_messages import MAX_CAUSE_LENGTH, Cause
from headrace.features.disaggregation.transport_events import LinkEvent, Transport
from headrace.features.disaggregation.weights import ServedWeights
from headrace.scheduler.plugin import Plugin
from headrace.scheduler.scheduler import Scheduler


def cause_of(reason: Aborted) -> Cause:
    # A message may quote a client's text, which need not be valid Unicode.
    return Cause(reason.message.encode(errors="replace").decode()[:MAX_CAUSE_LENGTH], reason.status)


def ended_by(worker: str, cause: Cause) -> Aborted:
    return Aborted(f"The request ended on its {worker} worker: {cause.message}", cause.status)


def _digest(value: object) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=16).digest()


class Side(Plugin, ABC):
    """Names its requests by serial, and hears through `ended` of whatever ends one."""

    def __init__(self, scheduler: Scheduler, transport: Transport, weights: ServedWeights) -> None:
        self._lists = scheduler.lists
        self._scheduler = scheduler
        self._transport = transport
        self._cargo = KvTransfer(transport.page_bytes[0] > 0, scheduler.config.limits.window)
        self._totals = scheduler.meter.totals
        self._weights = weights
        self._last_prompt: list[int] = []
        self._last_digest = b""

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        self._transport.start(wake)
        return runner

    def stop(self) -> None:
        self._transport.close()

    def advance(self) -> None:
        for event in self._transport.take_events():
            self._handle(event)

    @abstractmethod
    def _handle(self, event: LinkEvent) -> None:
        """A peer may say anything at any time, and can harm only the requests that are paired with it."""

    def _digest_of(self, req: Request) -> bytes:
        """Twins have the same. An adapter counts by its weights, since one name may stand for two adapters."""
        if req.tokens is not self._last_prompt:  # the samples of a prompt arrive together, and share this list
            self._last_prompt, self._last_digest = req.tokens, _digest(req.tokens)
        return _digest((self._last_digest, self._weights.adapter(req.spec.adapter)))

    def _abort(self, serial: int, reason: Aborted) -> None:
        req = self._lists.require(serial)
        self._lists.of(req).abort_one(req, reason)

    def _count_failure(self, reason: Aborted, pulled: bool) -> None:
        if reason.status is None:
            return
        if pulled:
            self._totals.transfer_failures += 1
        else:
            self._totals.bootstrap_failures += 1
