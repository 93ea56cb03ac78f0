"""The handle through which an API reads a live call's output. Use it only on the service's event loop."""

import asyncio
from collections.abc import Callable, Iterable
from copy import copy
from itertools import islice
from typing import Final, Self, TypeAlias, TypeVar

from msgspec.structs import replace

from headrace.core.errors import RequestError
from headrace.core.messages import Aborted, RequestOutput
from headrace.service.outputs.deferred_replies import DeferredWork
from headrace.service.outputs.sample import Delta, Sample, format_size
from headrace.service.protocol.priorities import Priority
from headrace.service.resources.memory_budget import LOGPROB_ENTRY_BYTES, LOGPROB_ROW_BYTES, TOKEN_BYTES, Reservation
from headrace.service.resources.workers import InputSize, WorkerThreads
from headrace.text.served import NoTokenizer
from headrace.text.tokenizer import Tokenizer

T = TypeVar("T")

DeferHook: TypeAlias = Callable[["Generation", Delta], DeferredWork]

_SAMPLES_PER_READ: Final = 128


class Generation:
    """The samples (output sequences) of one API call: all of the first prompt's, then all of the second's, and so on.

    The output router writes to a generation through `accept` and `add`. An API reads from it: a stream calls `read` in
    a loop, and a reply that is not streamed awaits `result`. Reading detokenizes and parses the new tokens, through
    `Sample.take`.

    Whoever receives a generation must `close` it, or leave its `with` block. Closing aborts the unfinished samples, and
    returns the call's share of the memory budget once they have ended.

    The dispatcher appends each sample as it sends it, so `samples` is complete once `acceptance` has returned.
    """

    def __init__(
        self,
        samples: list[Sample],
        *,
        num_samples: int,
        all_ids: list[str],
        stream: bool,
        tokenizer: Tokenizer,
        workers: WorkerThreads,
        withdraw: Callable[["Generation"], None],
        arrived_at: float,
        trace_headers: dict[str, str],
        reservation: Reservation | None = None,
        defer: DeferHook | None = None,
        pin: str | None = None,
        on_sample_finished: Callable[[Sample], None] | None = None,
    ) -> None:
        self.samples = samples
        self.all_ids = all_ids  # every id of the call; an abort of the first id matches all of its samples
        self.stream = stream
        self.tokenizer = tokenizer
        self.has_text = not isinstance(tokenizer, NoTokenizer)
        self.arrived_at = arrived_at
        self.trace_headers = trace_headers
        # The call's share of the memory budget, which is held until the call has both finished and been closed.
        self.reservation = reservation
        self.defer = defer  # the hook that receives each finished sample, and delays its reply
        self.pin = pin  # the name under which a streaming session pins its KV
        self.priority = Priority()  # The dispatcher sets this when it sends the call.
        self.failure: RequestError | None = None  # the first failure of any sample
        self.num_logprobs = 0  # the number of output logprobs received so far
        self.output_bytes = 0
        self._is_closed = False
        self._workers = workers
        self._withdraw = withdraw
        self._on_sample_finished = on_sample_finished
        self._num_unaccepted = self._num_unfinished = num_samples
        self._unread: dict[int, Sample] = {}
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    @property
    def exhausted(self) -> bool:
        """Whether every sample's final output has been read."""
        return self.finished and not self._unread

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if self.finished:
            self.release()
        elif not was_closed:
            self._withdraw(self)

    def release(self) -> None:
        """Returns the call's share of the memory budget."""
        if self.reservation:
            self.reservation.release()
            self.reservation = None

    async def read(self) -> list[Delta]:
        """Waits for new output, and returns a delta for each sample that has some, up to `_SAMPLES_PER_READ` of them.

        The list is empty once every sample's final output has been read.
        """
        if self._unread:
            await asyncio.sleep(0)  # let other streams run while a backlog is read
        await self.until(lambda: bool(self._unread) or self.finished)
        ready_indexes = list(islice(self._unread, _SAMPLES_PER_READ))
        return [self._unread.pop(index).take(self.tokenizer) for index in ready_indexes]

    async def result(self) -> list[Delta]:
        """Waits for every sample to finish, and returns their complete outputs. Raises the first failure."""
        await self._wait_or_raise(lambda: self.finished)
        size = InputSize(
            items=len(self.samples), costly_values=sum(sample.completion_tokens for sample in self.samples)
        )
        return await self._workers.run(
            lambda: [sample.take(self.tokenizer, whole=True) for sample in self.samples], size
        )

    async def format_result(self, formatter: Callable[[Iterable[Delta]], T]) -> T:
        """Waits for every sample to finish, and returns what `formatter` makes of their complete outputs.

        With many samples, the deltas are built one at a time as `formatter` iterates, so they are never all in memory.
        """
        size = InputSize(items=len(self.samples))
        if not size.is_large:
            return await self.format_deltas(await self.result(), formatter)
        await self._wait_or_raise(lambda: self.finished)
        deltas = (sample.take(self.tokenizer, whole=True) for sample in self.samples)
        return await self._workers.run(lambda: formatter(deltas), size)

    async def completion(self) -> None:
        """Waits for every sample to finish, for a reply that cannot be partial, such as a batch of embeddings.

        Unlike `result`, this also raises if a sample was aborted on request.
        """
        await self._wait_or_raise(lambda: self.finished)
        for sample in self.samples:
            if sample.finish_info and isinstance(sample.finish_info.reason, Aborted):
                raise RequestError(sample.finish_info.reason.message, 409)

    async def format_deltas(self, deltas: list[Delta], formatter: Callable[[list[Delta]], T]) -> T:
        """Applies `formatter` to deltas that were just read, on a worker thread if they are large."""
        size = format_size(deltas)
        if not size.is_large:
            return formatter(deltas)
        # The event loop goes on updating live samples, so the worker thread gets copies.
        if not self.finished:
            deltas = [replace(delta, sample=copy(delta.sample)) for delta in deltas]
        return await self._workers.run(lambda: formatter(deltas), size)

    async def acceptance(self) -> None:
        """Waits until the engine has queued or finished every sample. Raises the first refusal."""
        await self._wait_or_raise(lambda: not self._num_unaccepted)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def accept(self, sample: Sample) -> None:
        """Records that the engine has queued `sample`, or has already answered it."""
        if not sample.accepted:
            sample.accepted = True
            self._num_unaccepted -= 1
            if not self._num_unaccepted:
                self._changed.set()

    def add(self, sample: Sample, output: RequestOutput, now: float) -> None:
        """Records one output of the engine, charges its memory, and wakes the reader if it has something to do."""
        sample.add(output, now)
        nbytes = len(output.tokens) * TOKEN_BYTES + len(output.embedding)
        if output.logprobs is not None:
            self.num_logprobs += len(output.logprobs) * sample.logprobs_per_token
            rows = len(output.logprobs) + len(output.prompt_logprobs or ())
            nbytes += rows * (LOGPROB_ROW_BYTES + sample.logprobs_per_token * LOGPROB_ENTRY_BYTES)
        self.output_bytes += nbytes
        if self.reservation:
            self.reservation.hold(nbytes)
        if output.withheld is not None:
            # The final output is being withheld for the `defer` hook. Hide the sample from the reader, so that its last
            # tokens are read together with that final output.
            self._unread.pop(sample.index, None)
            return
        self._unread[sample.index] = sample
        if not sample.accepted:
            self.accept(sample)
        if output.finish_info is not None:
            self._num_unfinished -= 1
            self.failure = self.failure or sample.failure
            if self._on_sample_finished:
                self._on_sample_finished(sample)
            if self._is_closed and self.finished:
                self.release()
        if self.stream or self.finished or self.failure:
            self._changed.set()

    async def _wait_or_raise(self, condition: Callable[[], bool]) -> None:
        await self.until(lambda: self.failure is not None or condition())
        if self.failure is not None:
            raise self.failure
