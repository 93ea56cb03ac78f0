"""One live document. Call it only on the service's event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol
from uuid import uuid4

from msgspec.structs import replace

from headrace.core.errors import RequestError
from headrace.core.messages import (
    ABANDONED,
    ABORTED_ON_REQUEST,
    BUDGET_SPENT,
    Aborted,
    AbortReq,
    ChainLink,
    FinishReason,
    ReachedLength,
    RequestOutput,
)
from headrace.service.dispatch.dispatcher import TOO_MANY_SCORES, Dispatcher
from headrace.service.dispatch.ids import name_samples
from headrace.service.documents.joined import JoinedSample, has_run
from headrace.service.inputs.input_processor import ProcessedPrompt
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.protocol import limits
from headrace.service.protocol.adapter import LoadedAdapter
from headrace.service.protocol.call import Call, DocumentOptions
from headrace.service.protocol.sampling import Sampling
from headrace.service.protocol.trace_headers import trace_headers
from headrace.service.resources.workers import Workers
from headrace.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Windows(Protocol):
    """`open` and `prepare` raise `RequestError`."""

    async def open(self) -> list[range]:
        """The pages of each."""

    async def prepare(self, window: Generation, pages: range, sampling: Sampling) -> ProcessedPrompt: ...

    def close(self) -> None: ...


class _Window(Generation):
    """To the dispatcher, the logs and the metrics, each window is a call of its own."""

    pages = range(0)
    on_output: Callable[[Sample], None]

    @property
    def choice(self) -> Sample:
        return self.choices[0]

    def add(self, choice: Sample, output: RequestOutput, now: float) -> None:
        super().add(choice, output, now)
        self.on_output(choice)

    async def end(self) -> None:
        await self.until(lambda: self.finished)


class Chain:
    """At most three windows exist: one runs, one is parked, and one is unsent.

    The unsent one has read no page. It is there so that aborts, a drain and an adapter's unload find the document
    even when none of it is in an engine.
    """

    def __init__(
        self,
        call: Call,
        options: DocumentOptions,
        sampling: Sampling,
        dispatcher: Dispatcher,
        tokenizer: Tokenizer,
        workers: Workers,
    ) -> None:
        names, ((rid, parents),) = name_samples(call, 1)
        self._dispatcher = dispatcher
        self._workers = workers
        self._adapter: LoadedAdapter | None = None
        self._priority = call.priority
        self._name = f"\0{uuid4().hex}"  # no caller's prefix begins like this
        self._budget = min(sampling.stop.max_new_tokens, limits.MAX_DOCUMENT_TOKENS)
        most = min(self._budget, options.max_window_tokens or self._budget)
        self._sampling = replace(sampling, stop=replace(sampling.stop, max_new_tokens=most), explicit_length=False)
        self._whole = JoinedSample(rid, parents, sampling, dispatcher.replicas.weight_version, options.separator)
        dispatcher.placer.place(call, [self._whole], deferred=False)
        self.generation = Generation([self._whole], [*names, self._name], call.stream, tokenizer, workers, self._leave)
        self.generation.trace_headers = trace_headers()
        self._first_page = options.first_page
        self._windows: deque[_Window] = deque()
        self._feeder: asyncio.Task[None] | None = None
        self._cause: Aborted | None = None  # of its early end

    def start(self, windows: Windows, adapter: LoadedAdapter | None) -> None:
        ids, self._adapter = self._dispatcher.ids, adapter
        ids.claim(self.generation.names)
        try:
            self._open(0, self._first_page)
        except BaseException:
            ids.release(self.generation.names)
            raise
        self._feeder = asyncio.create_task(self._feed(windows))

    async def _feed(self, windows: Windows) -> None:
        try:
            ranges = await windows.open()
            for index, pages in enumerate(ranges):
                await self._until(lambda: len(self._windows) <= 2)
                if self._cause is None:
                    await self._send(windows, index, pages, is_last=pages is ranges[-1])
        except RequestError as error:
            await self._fail(error.with_traceback(None))
        except Exception as error:
            logger.exception("Preparing a window of a document failed")
            await self._fail(RequestError(f"Preparing a window of the document failed: {error!r}", 500))
        finally:
            windows.close()

    async def _send(self, windows: Windows, index: int, pages: range, is_last: bool) -> None:
        dispatcher, window, whole = self._dispatcher, self._windows[-1], self._whole
        if index:
            window.arrived_at = time.monotonic()
        prompt = await windows.prepare(window, pages, self._sampling)
        if not index and dispatcher.ids.take_early_aborts(self.generation.names):
            self._settle(ABORTED_ON_REQUEST)
            return
        if not is_last:
            self._open(index + 1, pages.stop)
        window.pages, window.choice.dp_rank = pages, whole.dp_rank
        await dispatcher.send(window, [prompt], self._priority)
        whole.dp_rank = window.choice.dp_rank
        if not index:
            await window.until(lambda: window.choice.accepted)
            self.generation.accept(whole)

    async def _fail(self, failure: RequestError) -> None:
        if not self._whole.accepted:  # like any invalid call, it leaves no trace
            self.generation.failure = failure
            while self._windows:
                self._dispatcher.discard(self._windows.pop())
            self._settle(Aborted(failure.message, failure.status))
            return
        # The pages before it come out whole, whatever the timing.
        await self._until(lambda: self._windows[0].choice.request is None)
        page = self._whole.windows[-1].last_page + 1
        self._settle(Aborted(f"The document stopped at page {page}: {failure.message}", failure.status))

    async def _until(self, condition: Callable[[], bool]) -> None:
        """`condition` changes only as the first window ends."""
        while not condition():
            await self._windows[0].end()

    def _open(self, index: int, page: int) -> None:
        whole, generation, dispatcher = self._whole, self.generation, self._dispatcher
        rid, parents = f"{whole.rid}_page{page}", (*whole.parents, whole.rid, self._name)
        choice = Sample(0, rid, parents, self._sampling, whole.weight_version)
        choice.link = ChainLink(self._name, index, self._budget)
        window = _Window([choice], [rid], generation.stream, generation.tokenizer, self._workers, dispatcher.withdraw)
        window.on_output, window.trace_headers = self._on_output, generation.trace_headers
        dispatcher.open(window, [self._adapter])
        self._windows.append(window)

    def _on_output(self, choice: Sample) -> None:
        """Only the first window gains tokens, but any may be the first to be aborted."""
        generation, windows = self.generation, self._windows
        if choice is windows[0].choice and has_run(choice):
            output = self._whole.absorb(choice.take(generation.tokenizer), windows[0].pages)
            generation.add(self._whole, output, time.monotonic())
        while windows and windows[0].finished:
            windows.popleft()
        if choice.ending and isinstance(reason := choice.ending.reason, Aborted):
            self._whole.plan = choice.plan if self._cause is None else self._whole.plan  # names a failed grammar
            self._settle(reason)
        elif generation.scores > limits.MAX_CALL_LOGPROBS:
            self._settle(TOO_MANY_SCORES)
        elif choice.ending and windows and self._whole.completion_tokens >= self._budget:
            self._settle(BUDGET_SPENT)
        elif not windows:
            self._finish()

    def _leave(self, _: Generation) -> None:
        self._settle(ABANDONED)

    def _settle(self, cause: Aborted) -> None:
        """End every window. The first cause stands, and the reply waits for the last of their endings."""
        if self._cause is None:
            self._cause = cause
            self._stop(cause)
        if not self._windows:
            self._finish()

    def _stop(self, reason: Aborted) -> None:
        if feeder := self._feeder:
            self._feeder = None
            feeder.cancel()
            self._dispatcher.abort(AbortReq(self._name, reason=reason))

    def _finish(self) -> None:
        if self.generation.finished:
            return
        self._stop(ABORTED_ON_REQUEST)  # the engine forgets the chain
        reason: FinishReason | None = ReachedLength(self._budget) if self._cause == BUDGET_SPENT else self._cause
        output = self._whole.last_output(reason, self._dispatcher.replicas.weight_version)
        self._dispatcher.ids.release(self.generation.names)
        self.generation.add(self._whole, output, time.monotonic())
