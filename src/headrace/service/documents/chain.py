"""Runs one document, one page group after another. Use it only on the service's event loop."""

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
from headrace.service.dispatch.dispatcher import TOO_MANY_LOGPROBS, Dispatcher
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
from headrace.service.resources.workers import WorkerThreads
from headrace.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class PageGroupSource(Protocol):
    """Supplies a document's page groups. `open` and `prepare` raise `RequestError`."""

    async def open(self) -> list[range]:
        """Returns the page numbers of each group."""

    async def prepare(self, group: Generation, pages: range, sampling: Sampling) -> ProcessedPrompt: ...

    def close(self) -> None: ...


class _PageGroup(Generation):
    """One page group. The dispatcher, the logs and the metrics see it as a call of its own."""

    pages = range(0)
    on_output: Callable[[Sample], None]

    @property
    def sample(self) -> Sample:
        return self.samples[0]

    def add(self, sample: Sample, output: RequestOutput, now: float) -> None:
        super().add(sample, output, now)
        self.on_output(sample)

    async def end(self) -> None:
        await self.until(lambda: self.finished)


class DocumentChain:
    """Sends a document's page groups in order, and joins their outputs into `generation`.

    At most three groups exist at a time: one running, one parked in the engine, and one unsent. The unsent one has read
    no page yet. It lets aborts, a drain and an adapter unload find the document even when no group is in an engine.
    """

    def __init__(
        self,
        call: Call,
        options: DocumentOptions,
        sampling: Sampling,
        dispatcher: Dispatcher,
        tokenizer: Tokenizer,
        workers: WorkerThreads,
    ) -> None:
        names, ((rid, parents),) = name_samples(call, 1)
        self._dispatcher = dispatcher
        self._workers = workers
        self._adapter: LoadedAdapter | None = None
        self._priority = call.priority
        self._name = f"\0{uuid4().hex}"  # no client's prefix starts with NUL
        self._budget = min(sampling.stop.max_new_tokens, limits.MAX_DOCUMENT_TOKENS)
        max_group_tokens = min(self._budget, options.max_window_tokens or self._budget)
        self._sampling = replace(
            sampling, stop=replace(sampling.stop, max_new_tokens=max_group_tokens), explicit_length=False
        )
        self._joined = JoinedSample(rid, parents, sampling, dispatcher.replicas.weight_version, options.separator)
        dispatcher.placement.place(call, [self._joined], deferred=False)
        self.generation = Generation(
            [self._joined], [*names, self._name], call.stream, tokenizer, workers, self._on_reader_left
        )
        self.generation.trace_headers = trace_headers()
        self._first_page = options.first_page
        self._groups: deque[_PageGroup] = deque()
        self._feeder: asyncio.Task[None] | None = None
        self._abort_cause: Aborted | None = None  # why the document ended early, if it did

    def start(self, source: PageGroupSource, adapter: LoadedAdapter | None) -> None:
        ids, self._adapter = self._dispatcher.ids, adapter
        ids.claim(self.generation.names)
        try:
            self._open(0, self._first_page)
        except BaseException:
            ids.release(self.generation.names)
            raise
        self._feeder = asyncio.create_task(self._feed(source))

    async def _feed(self, source: PageGroupSource) -> None:
        try:
            ranges = await source.open()
            for index, pages in enumerate(ranges):
                await self._until(lambda: len(self._groups) <= 2)
                if self._abort_cause is None:
                    await self._send(source, index, pages, is_last=pages is ranges[-1])
        except RequestError as error:
            await self._fail(error.with_traceback(None))
        except Exception as error:
            logger.exception("Preparing a page group of a document failed")
            await self._fail(RequestError(f"Preparing a page group of the document failed: {error!r}", 500))
        finally:
            source.close()

    async def _send(self, source: PageGroupSource, index: int, pages: range, is_last: bool) -> None:
        dispatcher, group, joined_sample = self._dispatcher, self._groups[-1], self._joined
        if index:
            group.arrived_at = time.monotonic()
        prompt = await source.prepare(group, pages, self._sampling)
        if not index and dispatcher.ids.take_early_aborts(self.generation.names):
            self._abort(ABORTED_ON_REQUEST)
            return
        if not is_last:
            self._open(index + 1, pages.stop)
        group.pages, group.sample.dp_rank = pages, joined_sample.dp_rank
        await dispatcher.send(group, [prompt], self._priority)
        joined_sample.dp_rank = group.sample.dp_rank
        if not index:
            await group.until(lambda: group.sample.accepted)
            self.generation.accept(joined_sample)

    async def _fail(self, failure: RequestError) -> None:
        if not self._joined.accepted:  # like any invalid call, it is neither logged nor counted
            self.generation.failure = failure
            while self._groups:
                self._dispatcher.discard(self._groups.pop())
            self._abort(Aborted(failure.message, failure.status))
            return
        # Let the earlier page groups finish, so that the output does not depend on timing.
        await self._until(lambda: self._groups[0].sample.request is None)
        page = self._joined.page_groups[-1].last_page + 1
        self._abort(Aborted(f"The document stopped at page {page}: {failure.message}", failure.status))

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`, which may change only when the oldest page group finishes."""
        while not condition():
            await self._groups[0].end()

    def _open(self, index: int, page: int) -> None:
        joined_sample, generation, dispatcher = self._joined, self.generation, self._dispatcher
        rid, parents = f"{joined_sample.rid}_page{page}", (*joined_sample.parents, joined_sample.rid, self._name)
        sample = Sample(0, rid, parents, self._sampling, joined_sample.weight_version)
        sample.link = ChainLink(self._name, index, self._budget)
        group = _PageGroup([sample], [rid], generation.stream, generation.tokenizer, self._workers, dispatcher.withdraw)
        group.on_output, group.trace_headers = self._on_output, generation.trace_headers
        dispatcher.open(group, [self._adapter])
        self._groups.append(group)

    def _on_output(self, sample: Sample) -> None:
        """Only the oldest page group produces tokens, but any group may be the first to be aborted."""
        generation, groups = self.generation, self._groups
        if sample is groups[0].sample and has_run(sample):
            output = self._joined.append_group(sample.take(generation.tokenizer), groups[0].pages)
            generation.add(self._joined, output, time.monotonic())
        while groups and groups[0].finished:
            groups.popleft()
        if sample.finish_info and isinstance(reason := sample.finish_info.reason, Aborted):
            # The plan lets the error name the grammar that failed.
            self._joined.plan = sample.plan if self._abort_cause is None else self._joined.plan
            self._abort(reason)
        elif generation.num_logprobs > limits.MAX_CALL_LOGPROBS:
            self._abort(TOO_MANY_LOGPROBS)
        elif sample.finish_info and groups and self._joined.completion_tokens >= self._budget:
            self._abort(BUDGET_SPENT)
        elif not groups:
            self._finish()

    def _on_reader_left(self, _: Generation) -> None:
        self._abort(ABANDONED)

    def _abort(self, cause: Aborted) -> None:
        """Aborts every page group. The first cause is kept, and the reply waits until all groups have finished."""
        if self._abort_cause is None:
            self._abort_cause = cause
            self._abort_in_engine(cause)
        if not self._groups:
            self._finish()

    def _abort_in_engine(self, reason: Aborted) -> None:
        if feeder := self._feeder:
            self._feeder = None
            feeder.cancel()
            self._dispatcher.abort(AbortReq(self._name, reason=reason))

    def _finish(self) -> None:
        if self.generation.finished:
            return
        self._abort_in_engine(ABORTED_ON_REQUEST)  # makes the engine forget the chain
        reason: FinishReason | None = (
            ReachedLength(self._budget) if self._abort_cause == BUDGET_SPENT else self._abort_cause
        )
        output = self._joined.final_output(reason, self._dispatcher.replicas.weight_version)
        self._dispatcher.ids.release(self.generation.names)
        self.generation.add(self._joined, output, time.monotonic())
