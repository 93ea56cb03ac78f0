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
from headrace.service.dispatch.aborter import Aborter
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.dispatch.ids import CallIds
from headrace.service.dispatch.output_router import TOO_MANY_LOGPROBS
from headrace.service.dispatch.pending import PendingCall
from headrace.service.dispatch.registry import CallRegistry
from headrace.service.dispatch.replicas import Replicas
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

    async def prepare(self, pending: PendingCall, pages: range) -> ProcessedPrompt: ...

    def close(self) -> None: ...


class _PageGroup(Generation):
    """One page group. The dispatcher, the logs and the metrics see it as a call of its own.

    Its `samples` are empty until it is sent or aborted.
    """

    def __init__(
        self,
        pending: PendingCall,
        document: Generation,
        workers: WorkerThreads,
        withdraw: Callable[[Generation], None],
        on_output: Callable[[Sample], None],
    ) -> None:
        super().__init__(
            [],
            num_samples=1,
            all_ids=pending.ids.all_ids,
            stream=document.stream,
            tokenizer=document.tokenizer,
            workers=workers,
            withdraw=withdraw,
            arrived_at=pending.arrived_at,
            trace_headers=document.trace_headers,
        )
        self.pending = pending
        self.pages = range(0)
        self._on_output = on_output

    def add(self, sample: Sample, output: RequestOutput, now: float) -> None:
        super().add(sample, output, now)
        self._on_output(sample)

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
        ids: CallIds,
        dp_rank: int | None,
        *,
        replicas: Replicas,
        calls: CallRegistry,
        dispatcher: Dispatcher,
        aborter: Aborter,
        tokenizer: Tokenizer,
        workers: WorkerThreads,
    ) -> None:
        self._replicas = replicas
        self._calls = calls
        self._dispatcher = dispatcher
        self._aborter = aborter
        self._workers = workers
        self._adapter: LoadedAdapter | None = None
        self._priority = call.priority
        self._name = f"\0{uuid4().hex}"  # the chain's hidden id, which no client's prefix can match because of the NUL
        self._budget = min(sampling.stop.max_new_tokens, limits.MAX_DOCUMENT_TOKENS)
        max_group_tokens = min(self._budget, options.max_window_tokens or self._budget)
        self._sampling = replace(
            sampling, stop=replace(sampling.stop, max_new_tokens=max_group_tokens), explicit_length=False
        )
        self._joined = JoinedSample(
            ids.rid(0), ids.parents(0), sampling, replicas.weight_version, dp_rank, options.separator
        )
        self.generation = Generation(
            [self._joined],
            num_samples=1,
            all_ids=[*ids.all_ids, self._name],
            stream=call.stream,
            tokenizer=tokenizer,
            workers=workers,
            withdraw=self._on_reader_left,
            arrived_at=time.monotonic(),
            trace_headers=trace_headers(),
        )
        self._first_page = options.first_page
        self._groups: deque[_PageGroup] = deque()
        self._feeder: asyncio.Task[None] | None = None
        self._abort_cause: Aborted | None = None  # why the document ended early, if it did

    def start(self, source: PageGroupSource, adapter: LoadedAdapter | None) -> None:
        ids, self._adapter = self._calls.ids, adapter
        ids.claim(self.generation.all_ids)
        try:
            self._open(0, self._first_page)
        except BaseException:
            ids.release(self.generation.all_ids)
            raise
        self._feeder = asyncio.create_task(self._feed(source))

    async def _feed(self, source: PageGroupSource) -> None:
        """Prepares and sends each page group in turn. It waits while two groups are already in the engine."""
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
        group = self._groups[-1]
        if index:
            group.arrived_at = group.pending.arrived_at = time.monotonic()
        prompt = await source.prepare(group.pending, pages)
        if not index and self._calls.ids.take_early_aborts(self.generation.all_ids):
            self._abort(ABORTED_ON_REQUEST)
            return
        if not is_last:
            self._open(index + 1, pages.stop)
        group.pages, group.pending.assignments = pages, [(self._joined.dp_rank, None)]
        self._dispatcher.send(group.pending, group, [prompt], self._priority)
        (sample,) = group.samples
        self._joined.dp_rank = sample.dp_rank
        if not index:
            await group.until(lambda: sample.accepted)
            self.generation.accept(self._joined)

    async def _fail(self, failure: RequestError) -> None:
        """Ends the document because a page group could not be prepared."""
        if not self._joined.accepted:  # Like any invalid call, this one is neither logged nor counted.
            self.generation.failure = failure
            while self._groups:
                self._calls.discard(self._groups.pop().pending)
            self._abort(Aborted(failure.message, failure.status))
            return
        # Let the earlier page groups finish, so that the output does not depend on timing.
        await self._until(lambda: not self._groups[0].samples)
        page = self._joined.page_groups[-1].last_page + 1
        self._abort(Aborted(f"The document stopped at page {page}: {failure.message}", failure.status))

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`, which may change only when the oldest page group finishes."""
        while not condition():
            await self._groups[0].end()

    def _open(self, index: int, page: int) -> None:
        """Registers the page group that starts at `page` as a pending call."""
        joined = self._joined
        ids = CallIds([f"{joined.rid}_page{page}"], (*joined.parents, joined.rid, self._name), num_prompts=1, n=1)
        link = ChainLink(self._name, index, self._budget)
        pending = PendingCall(ids, [self._sampling], [self._adapter], [(None, None)], link)
        group = _PageGroup(pending, self.generation, self._workers, self._aborter.withdraw, self._on_output)
        pending.on_aborted = lambda: self._dispatcher.send(pending, group, [], None)  # finishes the group at once
        self._calls.open(pending)
        self._groups.append(group)

    def _on_output(self, sample: Sample) -> None:
        """Joins a page group's new output into the document's, and ends the document if it should end.

        Only the oldest page group produces tokens, but any group may be the first to be aborted.
        """
        generation, groups = self.generation, self._groups
        if sample in groups[0].samples and has_run(sample):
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
            self._aborter.abort(AbortReq(self._name, reason=reason))

    def _finish(self) -> None:
        if self.generation.finished:
            return
        self._abort_in_engine(ABORTED_ON_REQUEST)  # makes the engine forget the chain
        reason: FinishReason | None = (
            ReachedLength(self._budget) if self._abort_cause == BUDGET_SPENT else self._abort_cause
        )
        output = self._joined.final_output(reason, self._replicas.weight_version)
        self._calls.ids.release(self.generation.all_ids)
        self.generation.add(self._joined, output, time.monotonic())
