"""Publishes the changes of the prefix cache, in numbered batches, to any number of subscribers.

The engine reports page events (`KvEvent`), which `CacheMirror` translates into block events (`BlockEvent`). A block is
a KV page that is identified by a hash of its content, and a "change" in this file is one block event. A subscriber's
cursor is the sequence number of the last batch that it has read.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Final

from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.core.info import ModelInfo
from headrace.core.kv_events import CacheCleared, KvEvent
from headrace.core.messages import ControlReply, WatchCacheReq
from headrace.service.dispatch.control_calls import ControlCalls
from headrace.service.reports.kv_blocks import BlockEvent, BlockStored, CacheMirror

BATCH_CHANGES: Final = 512  # the most block events in a batch, which take a millisecond or two of the event loop
# The number of block events that are kept for subscribers that are slow or that reconnect.
HISTORY_CHANGES: Final = 1 << 16
LINGER_SECONDS: Final = 10.0  # how long the last subscriber has to reconnect and resume


class SnapshotPart(Struct, frozen=True):
    index: int
    count: int
    blocks: int  # the number of blocks in the whole snapshot


class EventBatch(Struct, frozen=True):
    sequence: int
    made_at: float
    changes: Sequence[BlockEvent]
    snapshot: SnapshotPart | None = None


class HistoryGoneError(RequestError):
    def __init__(self, cursor: int) -> None:
        super().__init__(f"The batches after {cursor} are not kept. Subscribe from 0 for a snapshot.", 410)


class EventHistory:
    """The latest batches. All subscribers read this one copy, so a slow one costs no memory."""

    def __init__(self) -> None:
        # Sequence numbers start at the current time in microseconds. A cursor from an earlier history, or from before a
        # restart, is thus out of range and gets refused.
        self.newest = self._last_dropped = time.time_ns() // 1000
        self._batches: dict[int, EventBatch] = {}
        self._num_block_events = 0

    def add(self, changes: list[BlockEvent]) -> None:
        self.newest += 1
        self._batches[self.newest] = EventBatch(self.newest, time.time(), changes)
        self._num_block_events += len(changes)
        while self._num_block_events > HISTORY_CHANGES:
            self._last_dropped += 1
            self._num_block_events -= len(self._batches.pop(self._last_dropped).changes)

    def after(self, cursor: int) -> EventBatch | None:
        """Returns the batch that follows `cursor`, or None if there is none yet. Raises if `cursor` is out of range."""
        if not self._last_dropped <= cursor <= self.newest:
            raise HistoryGoneError(cursor)
        return self._batches.get(cursor + 1)


class CacheWatch:
    """The cache mirror and the event history, for one period during which the engine reports its page events."""

    def __init__(self, loop: asyncio.AbstractEventLoop, placeholder: int = 0) -> None:
        self.mirror = CacheMirror(placeholder)
        self.history = EventHistory()
        self.backlog: deque[KvEvent] = deque()
        self.changed = asyncio.Event()
        self._loop = loop

    def take(self, events: list[KvEvent]) -> None:
        """Queues the engine's page events. `_publish` translates them, one batch for each turn of the event loop."""
        if not self.backlog:
            self._loop.call_soon(self._publish)
        self.backlog += events

    def _publish(self) -> None:
        events = [self.backlog.popleft() for _ in range(min(len(self.backlog), BATCH_CHANGES))]
        if changes := self.mirror.apply(events):
            self.history.add(changes)
        if self.backlog:
            self._loop.call_soon(self._publish)
        # Setting and then clearing the event wakes only the readers that are waiting now.
        self.changed.set()
        self.changed.clear()


class Subscription:
    def __init__(self, watch: CacheWatch, cursor: int) -> None:
        self.cursor = cursor or watch.history.newest  # the last sequence number read, once the snapshot is done
        self._watch = watch
        self._snapshot = deque(() if cursor else _snapshot(watch.mirror.blocks(), self.cursor))
        watch.history.after(self.cursor)  # refuses a cursor that is out of range

    async def read(self, timeout: float) -> EventBatch | None:
        """Returns the next batch, or None if there is none within `timeout` seconds."""
        if self._snapshot:
            return self._snapshot.popleft()
        if self.cursor == self._watch.history.newest:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._watch.changed.wait()
        if batch := self._watch.history.after(self.cursor):
            self.cursor = batch.sequence
        return batch


class KvFeed:
    """Hands out subscriptions to the changes of the prefix cache.

    The engine reports its events only from the first subscription until shortly after the last one ends. For that
    period, a `CacheWatch` keeps a mirror of the cache and the latest batches. A new subscriber gets a snapshot of the
    mirror, and one that reconnects resumes from its cursor.
    """

    def __init__(self, model: ModelInfo, controls: ControlCalls, loop: asyncio.AbstractEventLoop) -> None:
        self._image_placeholder = model.images.placeholder if model.images else 0
        self._controls = controls
        self._loop = loop
        self._subscribers = 0
        # The current watch, and the engine's reply to the request that started it.
        self._watch: tuple[CacheWatch, asyncio.Future[ControlReply]] | None = None
        self._stop_timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def subscribe(self, cursor: int) -> AsyncIterator[Subscription]:
        """Yields a subscription to the batches after `cursor`. From 0, a snapshot comes first."""
        self._subscribers += 1
        try:
            yield Subscription(await self._caught_up(), cursor)
        finally:
            self._subscribers -= 1
            if not self._subscribers:
                self._stop_timer = self._loop.call_later(LINGER_SECONDS, self._stop_watching)

    def take(self, events: list[KvEvent]) -> None:
        """Receives an engine's page events. Events that arrive after the watch has ended are dropped."""
        if self._watch:
            self._watch[0].take(events)

    async def _caught_up(self) -> CacheWatch:
        """Starts a watch if there is none, and returns the watch once its mirror has applied every event received."""
        if self._stop_timer:
            self._stop_timer.cancel()
        if self._watch is None:
            watch = CacheWatch(self._loop, self._image_placeholder)
            self._watch = watch, self._controls.ask(WatchCacheReq)
        watch, started = self._watch
        await asyncio.shield(started)
        while watch.backlog:
            await watch.changed.wait()
        return watch

    def _stop_watching(self) -> None:
        self._watch = None
        self._controls.ask(lambda call_id: WatchCacheReq(call_id, watch=False))


def _snapshot(blocks: list[BlockStored], sequence: int) -> list[EventBatch]:
    """Splits a snapshot into batches. The last is numbered `sequence`, so that live batches follow without a gap."""
    changes: list[BlockEvent] = [CacheCleared(), *blocks]
    parts = [changes[start : start + BATCH_CHANGES] for start in range(0, len(changes), BATCH_CHANGES)]
    first, now = sequence - len(parts) + 1, time.time()
    return [
        EventBatch(first + index, now, part, SnapshotPart(index, len(parts), len(blocks)))
        for index, part in enumerate(parts)
    ]
