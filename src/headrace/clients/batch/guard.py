"""Keeps a run on the model that gave the output's earlier results."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from headrace.clients.batch.attempt import Answered, Blame, Setback, attempt
from headrace.clients.batch.errors import LineError
from headrace.clients.batch.identity import Identity, ModelChoice, identify
from headrace.clients.batch.request import Request, read_request
from headrace.clients.batch.result import Result, ServedBy
from headrace.clients.batch.source import Line
from headrace.clients.connection import Connection, ServerError


class EarlierModels:
    """Each model in an output, with the first line of the output that it answered."""

    def __init__(self) -> None:
        self._stamps: dict[ServedBy, int] = {}
        self._names: dict[str, tuple[int, int]] = {}  # from results with no stamp, and with the input's line too

    def note(self, result: Result, place: int, number: int) -> None:
        if result.response and result.response.served_by:
            self._stamps.setdefault(result.response.served_by, place)
        elif result.response:
            with suppress(msgspec.DecodeError):
                if isinstance(name := msgspec.json.decode(result.response.body, type=ModelChoice).model, str):
                    self._names.setdefault(name[:1024], (place, number))

    def conflicts(self, identity: Identity, lines: Iterable[Line]) -> Iterator[str]:
        for stamp, place in self._stamps.items():
            if other := identity.conflict(stamp):
                yield f"its line {place} comes from {other}"
        if now := identity.default_name:
            others = {number: (name, place) for name, (place, number) in self._names.items() if name != now[:1024]}
            for line in lines if others else ():
                # A reply repeats any name that its request gives, which then says nothing about the server.
                if line.number in others and not _names_a_model(line):
                    name, place = others[line.number]
                    yield f"its line {place} comes from the model {name[:200]!r}, and not {now[:200]!r}"


class GuardedSender:
    """After a setback the server may be another one, so it is asked again before its answers are kept."""

    def __init__(self, connection: Connection, identity: Identity, may_change: bool) -> None:
        self._connection = connection
        self._identity = identity
        self._may_change = may_change
        self._doubts = self._settled = 0
        self._version: object = None
        self._asking = asyncio.Lock()

    async def send(self, request: Request) -> Answered | Setback:
        outcome = await attempt(self._connection, request)
        if isinstance(outcome, Setback):
            self._doubts += 1
            return outcome
        if outcome.weight_version not in (None, self._version):
            self._version = outcome.weight_version
            self._doubts += 1
        if setback := await self._settle(self._doubts, request):
            return setback
        assert outcome.result.response
        outcome.result.response.served_by = self._identity.stamp(request.body)
        return outcome

    async def _settle(self, doubts: int, request: Request) -> Setback | None:
        async with self._asking:
            if self._settled < doubts:
                doubts = self._doubts
                try:
                    now = await identify(self._connection)
                except ServerError as error:
                    return Setback(Blame.SERVER, str(error))
                if not self._may_change and (other := now.conflict(self._identity.stamp(request.body))):
                    return Setback(Blame.RUN, f"The server's model has changed: the results so far come from {other}.")
                self._settled = doubts
                self._identity = now if self._may_change else self._identity
        return None


def _names_a_model(line: Line) -> bool:
    with suppress(LineError):
        return bool(msgspec.json.decode(read_request(line, lambda _, number: number).body, type=ModelChoice).model)
    return False
