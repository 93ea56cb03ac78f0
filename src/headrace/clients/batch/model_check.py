"""Checks that a run uses the same model that produced the output file's earlier results."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from headrace.clients.batch.attempt import CompletedLine, FailedAttempt, FailureScope, attempt
from headrace.clients.batch.errors import LineError
from headrace.clients.batch.identity import ModelChoice, ServerIdentity, identify
from headrace.clients.batch.request import BatchRequest, read_request
from headrace.clients.batch.result import BatchResult, ServedBy
from headrace.clients.batch.source import Line
from headrace.clients.connection import ModelConnection, ServerError


class EarlierModels:
    """The models that appear in an output file, each with the first output line that it produced."""

    def __init__(self) -> None:
        self._served_by: dict[ServedBy, int] = {}
        # Results that older versions wrote have no `served_by`, so their only clue is the `model` field of the reply.
        # This maps each such model name to the (output line, input line) numbers of the first result that has it.
        self._names: dict[str, tuple[int, int]] = {}

    def record(self, result: BatchResult, output_line: int, number: int) -> None:
        if result.response and result.response.served_by:
            self._served_by.setdefault(result.response.served_by, output_line)
        elif result.response:
            with suppress(msgspec.DecodeError):
                if isinstance(name := msgspec.json.decode(result.response.body, type=ModelChoice).model, str):
                    self._names.setdefault(name[:1024], (output_line, number))

    def conflicts(self, identity: ServerIdentity, lines: Iterable[Line]) -> Iterator[str]:
        """Yields a description of each earlier result that came from a model other than the server's."""
        for served_by, output_line in self._served_by.items():
            if other := identity.conflict(served_by):
                yield f"its line {output_line} comes from {other}"
        current = identity.default_name
        if not current:
            return
        differing_by_input_line = {
            number: (name, output_line) for name, (output_line, number) in self._names.items() if name != current[:1024]
        }
        if not differing_by_input_line:
            return
        for line in lines:
            # If a request names a model, the reply just repeats that name. Only the reply to a request without a name
            # shows which model the server really had.
            if line.number in differing_by_input_line and not _names_a_model(line):
                name, output_line = differing_by_input_line[line.number]
                yield f"its line {output_line} comes from the model {name[:200]!r}, and not {current[:200]!r}"


class ModelCheckingSender:
    """Sends requests, and checks that the server's model stays the same during the run.

    A failed attempt may mean that the server restarted with another model, and a new weight version means that the
    weights were updated. After either event, the server is identified again before any further result is returned.
    """

    def __init__(self, connection: ModelConnection, identity: ServerIdentity, may_change: bool) -> None:
        self._connection = connection
        self._identity = identity
        self._may_change = may_change
        # `_checks_requested` counts the failed attempts and the changes of weight version. `_checks_done` is the value
        # that this count had when the last successful check began. A check is due while the two differ, so concurrent
        # requests share one check.
        self._checks_requested = 0
        self._checks_done = 0
        self._version: object = None
        self._check_lock = asyncio.Lock()

    async def send(self, request: BatchRequest) -> CompletedLine | FailedAttempt:
        outcome = await attempt(self._connection, request)
        if isinstance(outcome, FailedAttempt):
            self._checks_requested += 1
            return outcome
        if outcome.weight_version not in (None, self._version):
            self._version = outcome.weight_version
            self._checks_requested += 1
        if failed := await self._check_identity(self._checks_requested, request):
            return failed
        assert outcome.result.response
        outcome.result.response.served_by = self._identity.served_by(request.body)
        return outcome

    async def _check_identity(self, requested: int, request: BatchRequest) -> FailedAttempt | None:
        async with self._check_lock:
            if self._checks_done < requested:
                requested = self._checks_requested
                try:
                    current_identity = await identify(self._connection)
                except ServerError as error:
                    return FailedAttempt(FailureScope.SERVER, str(error))
                if not self._may_change and (
                    other := current_identity.conflict(self._identity.served_by(request.body))
                ):
                    return FailedAttempt(
                        FailureScope.RUN, f"The server's model has changed: the results so far come from {other}."
                    )
                self._checks_done = requested
                self._identity = current_identity if self._may_change else self._identity
        return None


def _names_a_model(line: Line) -> bool:
    with suppress(LineError):
        return bool(msgspec.json.decode(read_request(line, lambda _, number: number).body, type=ModelChoice).model)
    return False
