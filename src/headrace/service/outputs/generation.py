"""A live call, as its reader sees it. Call it only on the service's event loop."""

import asyncio
import time
from collections.abc import Callable, Iterable
from copy import copy
from itertools import islice
from typing import Final, Self, TypeAlias, TypeVar

from msgspec.structs import replace

from headrace.core.errors import RequestError
from headrace.core.messages import Aborted, RequestOutput
from headrace.service.outputs.deferrals import Pending
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.priorities import Priority
from headrace.service.resources.memory_budget import LOGPROB_ENTRY_BYTES, LOGPROB_ROW_BYTES, TOKEN_BYTES, Reservation
from headrace.service.resources.workers import INLINE_EFFORT, Workers
from headrace.text.served import NoTokenizer
from headrace.text.tokenizer import Tokenizer

T = TypeVar("T")

Defer: TypeAlias = Callable[["Generation", Delta], Pending]

_CHOICES_PER_READ: Final = 128


class Generation:
    """The choices of one call, prompt-major. Leaving its `with` block aborts those that are unfinished."""

    def __init__(
        self,
        choices: list[Sample],
        names: list[str],
        stream: bool,
        tokenizer: Tokenizer,
        workers: Workers,
        withdraw: Callable[["Generation"], None],
    ) -> None:
        self.choices = choices
        self.names = names  # every id that it answers to; the first covers all its choices
        self.stream = stream
        self.tokenizer = tokenizer
        self.has_text = not isinstance(tokenizer, NoTokenizer)
        self.arrived_at = time.monotonic()
        self.priority = Priority()
        self.trace_headers: dict[str, str] = {}
        self.pin: str | None = None
        self.defer: Defer | None = None  # gets each finished answer, whose ending then waits for what it returns
        self.on_ending: Callable[[Sample], None] | None = None
        self.on_discard: Callable[[], None] | None = None  # runs once it has ended, or has turned out invalid
        self.failure: RequestError | None = None  # the first
        self.scores = 0  # logprobs received
        self.reservation: Reservation | None = None  # held until it has finished and its reader has left
        self.output_bytes = 0
        self._is_closed = False
        self._workers = workers
        self._withdraw = withdraw
        self._unaccepted = self._unfinished = len(choices)
        self._unread: dict[int, Sample] = {}
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def exhausted(self) -> bool:
        """Whether every ending has been read."""
        return self.finished and not self._unread

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if self.finished:
            self.release()
        elif not was_closed:
            self._withdraw(self)

    def release(self) -> None:
        if self.reservation:
            self.reservation.release()
            self.reservation = None

    async def read(self) -> list[Delta]:
        """Wait for new output, however much of it a choice has gathered. Empty once every ending has been read."""
        if self._unread:
            await asyncio.sleep(0)  # a backlog takes turns with other streams
        await self.until(lambda: bool(self._unread) or self.finished)
        due = list(islice(self._unread, _CHOICES_PER_READ))
        return [self._unread.pop(index).take(self.tokenizer) for index in due]

    async def result(self) -> list[Delta]:
        """Wait for the whole of every choice. The first failure is raised."""
        await self._succeed(lambda: self.finished)
        effort = sum(10 + choice.completion_tokens // 2 for choice in self.choices)
        return await self._workers.run(lambda: [choice.take(self.tokenizer) for choice in self.choices], effort)

    async def word_result(self, write: Callable[[Iterable[Delta]], T]) -> T:
        """`word` applied to `result`. With many choices, each delta exists only while it is written."""
        if len(self.choices) <= _CHOICES_PER_READ:
            return await self.word(await self.result(), write)
        await self._succeed(lambda: self.finished)
        deltas = (choice.take(self.tokenizer) for choice in self.choices)
        return await self._workers.run(lambda: write(deltas), INLINE_EFFORT + 20 * len(self.choices))

    async def completion(self) -> None:
        """Wait until every choice has run to its end. For a reply that cannot be partial, an abort is an error too."""
        await self._succeed(lambda: self.finished)
        for choice in self.choices:
            if choice.ending and isinstance(choice.ending.reason, Aborted):
                raise RequestError(choice.ending.reason.message, 409)

    async def word(self, deltas: list[Delta], write: Callable[[list[Delta]], T]) -> T:
        """Apply `write` to deltas that were just read, on another thread if they are large."""
        effort = sum(delta.effort for delta in deltas)
        if effort < INLINE_EFFORT:
            return write(deltas)
        if not self.finished:
            deltas = [replace(delta, choice=copy(delta.choice)) for delta in deltas]
        return await self._workers.run(lambda: write(deltas), effort)

    async def acceptance(self) -> None:
        """Wait until the engine has queued or ended every choice. The first refusal is raised."""
        await self._succeed(lambda: not self._unaccepted)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    def accept(self, choice: Sample) -> None:
        if not choice.accepted:
            choice.accepted = True
            self._unaccepted -= 1
            if not self._unaccepted:
                self.wake()

    def add(self, choice: Sample, output: RequestOutput, now: float) -> None:
        choice.add(output, now)
        nbytes = len(output.tokens) * TOKEN_BYTES + len(output.embedding)
        if output.logprobs is not None:
            self.scores += len(output.logprobs) * choice.scores_per_token
            rows = len(output.logprobs) + len(output.prompt_logprobs or ())
            nbytes += rows * (LOGPROB_ROW_BYTES + choice.scores_per_token * LOGPROB_ENTRY_BYTES)
        self.output_bytes += nbytes
        if self.reservation:
            self.reservation.hold(nbytes)
        if output.withheld is not None:
            self._unread.pop(choice.index, None)  # its last tokens go out with its ending
            return
        self._unread[choice.index] = choice
        if not choice.accepted:
            self.accept(choice)
        if output.ending is not None:
            self._unfinished -= 1
            self.failure = self.failure or choice.failure
            if self.on_ending:
                self.on_ending(choice)
            if self._is_closed and self.finished:
                self.release()
        if self.stream or self.finished or self.failure:
            self.wake()

    async def _succeed(self, condition: Callable[[], bool]) -> None:
        await self.until(lambda: self.failure is not None or condition())
        if self.failure is not None:
            raise self.failure
