"""What the two roles have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final

import msgspec

from headrace.core.messages import Aborted, Bootstrap, GenerateReq
from headrace.disaggregation.links import LinkEvent, Transport
from headrace.disaggregation.peer_messages import MAX_CAUSE_LENGTH, Cause
from headrace.scheduler.role import Role
from headrace.scheduler.scheduler import Scheduler

PROBE_HOST: Final = "2.2.2.2"  # how a router marks a health probe, which has no twin
PATIENCE: Final = 300.0  # seconds from a request's arrival until its KV has crossed


def needing_peer(bootstrap: Bootstrap | None) -> Bootstrap | None:
    return None if bootstrap is None or bootstrap.host == PROBE_HOST else bootstrap


def digest_of(spec: GenerateReq, bootstrap: Bootstrap) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode((spec.prompt, bootstrap.adapter)), digest_size=16).digest()


def cause_of(reason: Aborted) -> Cause:
    # A message may quote a client's text, which need not be valid Unicode.
    return Cause(reason.message.encode(errors="replace").decode()[:MAX_CAUSE_LENGTH], reason.status)


def ended_by(worker: str, cause: Cause) -> Aborted:
    return Aborted(f"The request ended on its {worker} worker: {cause.message}", cause.status)


class Side(Role, ABC):
    """Names its requests by serial, and hears through `Request.on_end` of whatever ends one."""

    def __init__(self, scheduler: Scheduler, transport: Transport) -> None:
        super().__init__(scheduler.lists)
        self._scheduler = scheduler
        self._transport = transport
        self._totals = scheduler.meter.totals

    def start(self, wake: Callable[[], None]) -> None:
        self._transport.start(wake)

    def close(self) -> None:
        self._transport.close()

    def advance(self) -> None:
        for event in self._transport.take_events():
            self._handle(event)

    @abstractmethod
    def _handle(self, event: LinkEvent) -> None:
        """A peer may say anything at any time, and can harm only the requests that are paired with it."""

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
