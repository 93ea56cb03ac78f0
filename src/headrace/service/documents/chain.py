"""Runs a multi-page document through the model, a few pages at a time. Use it only on the service's event loop.

A page group is a run of consecutive document pages that go into one engine request. The API calls it a window, as in
`pages_per_window`. The requests of one document form a chain, which the engine runs strictly in order, and `ChainLink`
is a request's position in that chain. In this file, "page" and "group" never refer to the KV cache.
"""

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
        """Validates the document, and returns the page numbers of each page group."""

    async def prepare(self, pending: PendingCall, pages: range) -> ProcessedPrompt: ...

    def close(self) -> None: ...


class _PageGroup(Generation):
    """The `Generation` of one page group. The dispatcher, the logs and the metrics see it as an API call of its own.

    `samples` is empty until the page group is sent or aborted, and then holds one sample.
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
        """Waits until the page group has finished."""
        await self.until(lambda: self.finished)


class DocumentChain:
    """Sends a document's page groups in order, and joins their outputs into `generation`, which the client reads.

    `start` launches `_feed`, a task that prepares and sends one page group after another. `_on_output` receives the
    page groups' outputs. The document ends in `_finish` once no page group is left, because all have either run or been
    aborted.

    At most three page groups exist at a time. The first is running, and the second is parked in the engine until the
    first ends. The third is a placeholder, which is registered as a pending call but has not loaded its pages or been
    sent. It exists so that aborts, a drain and an adapter unload can find the document even when none of its page
    groups is in an engine.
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
        # The chain's internal id, which is a parent of every page group. It starts with NUL, so that an abort by id
        # prefix does not match it by accident.
        self._chain_id = f"\0{uuid4().hex}"
        self._max_total_tokens = min(sampling.stop.max_new_tokens, limits.MAX_DOCUMENT_TOKENS)
        max_group_tokens = min(self._max_total_tokens, options.max_window_tokens or self._max_total_tokens)
        self._sampling = replace(
            sampling, stop=replace(sampling.stop, max_new_tokens=max_group_tokens), explicit_length=False
        )
        self._joined = JoinedSample(
            ids.rid(0), ids.parents(0), sampling, replicas.weight_version, dp_rank, options.separator
        )
        self.generation = Generation(
            [self._joined],
            num_samples=1,
            all_ids=[*ids.all_ids, self._chain_id],
            stream=call.stream,
            tokenizer=tokenizer,
            workers=workers,
            withdraw=self._on_reader_left,
            arrived_at=time.monotonic(),
            trace_headers=trace_headers(),
        )
        self._first_page = options.first_page
        # The unfinished page groups, oldest first. The last is the placeholder, unless every page group has been sent.
        self._page_groups: deque[_PageGroup] = deque()
        self._feeder: asyncio.Task[None] | None = None
        self._abort_cause: Aborted | None = None  # why the document ended early, if it did

    def start(self, source: PageGroupSource, adapter: LoadedAdapter | None) -> None:
        ids, self._adapter = self._calls.ids, adapter
        ids.claim(self.generation.all_ids)
        try:
            self._add_placeholder(0, self._first_page)
        except BaseException:
            ids.release(self.generation.all_ids)
            raise
        self._feeder = asyncio.create_task(self._feed(source))

    async def _feed(self, source: PageGroupSource) -> None:
        """Prepares and sends each page group in turn."""
        try:
            ranges = await source.open()
            for index, pages in enumerate(ranges):
                # Wait while two page groups are in the engine. The count includes the placeholder, so a length of 2
                # means that only one is.
                await self._until(lambda: len(self._page_groups) <= 2)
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
        """Loads `pages` into the placeholder and sends it. Unless `is_last`, a new placeholder is added first.

        Later page groups go to the replica of the first. Once the engine has accepted the first, the whole document
        counts as accepted.
        """
        group = self._page_groups[-1]
        if index:
            group.arrived_at = group.pending.arrived_at = time.monotonic()
        prompt = await source.prepare(group.pending, pages)
        if not index and self._calls.ids.take_early_aborts(self.generation.all_ids):
            self._abort(ABORTED_ON_REQUEST)
            return
        if not is_last:
            self._add_placeholder(index + 1, pages.stop)
        group.pages, group.pending.assignments = pages, [(self._joined.dp_rank, None)]
        self._dispatcher.send(group.pending, group, [prompt], self._priority)
        (sample,) = group.samples
        self._joined.dp_rank = sample.dp_rank
        if not index:
            await group.until(lambda: sample.accepted)
            self.generation.accept(self._joined)

    async def _fail(self, failure: RequestError) -> None:
        """Ends the document because a page group could not be prepared."""
        # If the first page group fails, the whole call is refused. Like any invalid call, it is neither logged nor
        # counted.
        if not self._joined.accepted:
            self.generation.failure = failure
            while self._page_groups:
                self._calls.discard(self._page_groups.pop().pending)
            self._abort(Aborted(failure.message, failure.status))
            return
        # Let the earlier page groups finish, so that the output does not depend on timing.
        await self._until(lambda: not self._page_groups[0].samples)
        page = self._joined.page_groups[-1].last_page + 1
        self._abort(Aborted(f"The document stopped at page {page}: {failure.message}", failure.status))

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`, which may change only when the oldest page group finishes."""
        while not condition():
            await self._page_groups[0].end()

    def _add_placeholder(self, index: int, page: int) -> None:
        """Registers the page group that starts at `page` as a pending call, without loading its pages."""
        joined = self._joined
        ids = CallIds([f"{joined.rid}_page{page}"], (*joined.parents, joined.rid, self._chain_id), num_prompts=1, n=1)
        link = ChainLink(self._chain_id, index, self._max_total_tokens)
        pending = PendingCall(ids, [self._sampling], [self._adapter], [(None, None)], link)
        group = _PageGroup(pending, self.generation, self._workers, self._aborter.withdraw, self._on_output)
        # Sending an aborted call with no prompts finishes its sample at once, without involving an engine.
        pending.on_aborted = lambda: self._dispatcher.send(pending, group, [], None)
        self._calls.open(pending)
        self._page_groups.append(group)

    def _on_output(self, sample: Sample) -> None:
        """Joins a page group's new output into the document's, and ends the document if it should end.

        Only the oldest page group produces tokens, but any group may be the first to be aborted.
        """
        generation, groups = self.generation, self._page_groups
        if sample in groups[0].samples and has_run(sample):
            output = self._joined.append_group(sample.take(generation.tokenizer), groups[0].pages)
            generation.add(self._joined, output, time.monotonic())
        while groups and groups[0].finished:
            groups.popleft()
        if sample.finish_info and isinstance(reason := sample.finish_info.reason, Aborted):
            # If this is the first abort, copy the page group's answer plan, from which `Sample.failure` takes the name
            # of the grammar field to blame.
            self._joined.plan = sample.plan if self._abort_cause is None else self._joined.plan
            self._abort(reason)
        elif generation.num_logprobs > limits.MAX_CALL_LOGPROBS:
            self._abort(TOO_MANY_LOGPROBS)
        elif sample.finish_info and groups and self._joined.completion_tokens >= self._max_total_tokens:
            self._abort(BUDGET_SPENT)
        elif not groups:
            self._finish()

    def _on_reader_left(self, _: Generation) -> None:
        self._abort(ABANDONED)

    def _abort(self, cause: Aborted) -> None:
        """Aborts every page group. The document ends once they have all finished, with the first `cause` given."""
        if self._abort_cause is None:
            self._abort_cause = cause
            self._release_chain(cause)
        if not self._page_groups:
            self._finish()

    def _release_chain(self, reason: Aborted) -> None:
        """Stops sending page groups, and aborts the chain's id. Only the first call has any effect.

        The abort ends any page group that is still live, and makes the engine drop its state for the chain. A document
        that succeeds needs the abort too, because nothing else tells the engine that no further page group will come.
        """
        if feeder := self._feeder:
            self._feeder = None
            feeder.cancel()
            self._aborter.abort(AbortReq(self._chain_id, reason=reason))

    def _finish(self) -> None:
        if self.generation.finished:
            return
        # No page group is left, so this only frees the engine's state for the chain.
        self._release_chain(ABORTED_ON_REQUEST)
        reason: FinishReason | None = (
            ReachedLength(self._max_total_tokens) if self._abort_cause == BUDGET_SPENT else self._abort_cause
        )
        output = self._joined.final_output(reason, self._replicas.weight_version)
        self._calls.ids.release(self.generation.all_ids)
        self.generation.add(self._joined, output, time.monotonic())
