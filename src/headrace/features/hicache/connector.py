"""Decides which pages are saved after each step, and which come back for a request."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, cast

from msgspec import Struct

from headrace.core.kv_allocation import KvAllocation, without_adapter
from headrace.core.kv_store import Pools
from headrace.core.list_kind import ListKind
from headrace.core.messages import RestoredPrefix, WeightSpan
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, LaunchedStep, ScheduledRequest, StepPlan, StepResult, StepRunner, pages_for
from headrace.features.hicache.copies import Place, Restore, save
from headrace.features.hicache.file_format import key_of, scope_of
from headrace.features.hicache.host_cache import HostCache
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.memory import allocation_of, most_cached_tokens
from headrace.scheduler.plugin import Plugin, Start, find_plugin
from headrace.scheduler.request_list import move
from headrace.scheduler.scheduler import Scheduler

_FULL, _WINDOW = range(2)  # the layer groups


class CacheSource(Struct, frozen=True):
    """The model, as far as its KV goes. The digests follow its updates."""

    pools: Pools
    provenance: Callable[[], bytes]
    adapter: Callable[[int], bytes]  # by slot


class HiCache(Plugin):
    """Pages are saved as they are computed, so an eviction waits for nothing and a restart finds them.

    It must be the last plugin, so that it sees each plan whole.
    """

    def __init__(self, source: CacheSource, shelves: HostCache, start: Start, scheduler: Scheduler) -> None:
        self._source = source
        self._shelves = shelves
        self._start = start
        self._scheduler = scheduler
        self._lists = scheduler.lists
        self._restoring = scheduler.lists[ListKind.RESTORING]
        self._memory = scheduler.memory
        lengths = [pool.layout.page_bytes for pool in source.pools()]
        self._groups = [group for group, length in enumerate(lengths) if length]
        self._most_pages = shelves.room_for(list(filter(None, lengths)))  # more would push out their own text's start
        self._behind = pages_for(scheduler.config.limits.window - 1)
        self._saves: deque[Callable[[], None]] = deque()  # for each plan that is yet to be launched
        self._wake: Callable[[], None] = lambda: None

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        self._wake = wake
        return _Saver(runner, self._saves)

    def close(self) -> None:
        self._shelves.close()

    def delays(self, req: Request, page: int) -> bool:
        """While that page is on its way for another request, since waiting will share it."""
        return page < most_cached_tokens(req) // PAGE_TOKENS and any(
            page in _restore_of(other).span
            and other.namespace == req.namespace
            and other.digests[page] == req.digests[page]
            for other in self._restoring
        )

    def takes_admitted(self, req: Request) -> bool:
        allocation, key = allocation_of(req), self._keys(req)
        span = self._stored_span(key, req.computed // PAGE_TOKENS, most_cached_tokens(req) // PAGE_TOKENS)
        if not (span and self._memory.skip(req, span.stop)):
            return False
        places = [place for group in self._groups for place in self._places(allocation, key, group, span, span.stop)]
        restore = Restore(span, places)
        allocation.copies.append(restore)
        if versions := find_plugin(self._scheduler.plugins, KvVersions):
            version = self._scheduler.outbox.weight_version
            versions.adopt(allocation.pages, [WeightSpan(version, req.computed, span.stop * PAGE_TOKENS)])
        move([req], self._lists.chunked, self._restoring)
        self._start(partial(restore.run, self._source.pools, self._shelves, self._wake))
        return True

    def returns_prompt(self) -> Request | None:
        for req in [req for req in self._restoring if _restore_of(req).done]:
            restore = _restore_of(req)
            is_whole = restore.landed == len(restore.places)
            if not is_whole and _WINDOW in self._groups:
                self._scheduler.admission.retract(req)  # it has let go of the window that a shorter prefix needs
                continue
            allocation_of(req).copies.remove(restore)
            tokens = (len(restore.span) if is_whole else restore.landed) * PAGE_TOKENS
            req.computed = req.scheduled = req.computed + tokens
            if not req.num_retractions and req.computed > req.cached_tokens:
                self._scheduler.meter.restored(req, RestoredPrefix(restore.tier, tokens))
            move([req], self._restoring, self._lists.chunked)
            return req
        return None

    def kv_outdated(self) -> None:
        for req in list(self._restoring):
            self._scheduler.admission.retract(req)

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        if plan.is_empty:
            return
        places: list[Place] = []
        for serial, scheduled_req in zip(serials, plan.scheduled_reqs, strict=True):
            places += self._to_save(self._lists.decoding.get(serial) or self._lists.require(serial), scheduled_req)
        self._saves.append(partial(self._save, places, self._memory.cache.epoch))

    def _to_save(self, req: Request, scheduled_req: ScheduledRequest) -> list[Place]:
        """A prompt's last chunk offers all of it again, which marks what the tiers have as used."""
        allocation = allocation_of(req)
        first = 0 if scheduled_req.start < req.prompt_length <= req.scheduled else allocation.saved
        span = range(first, min(min(req.scheduled, len(req.tokens), req.most_shared) // PAGE_TOKENS, self._most_pages))
        if not span or self._memory.cache.shared_in(allocation) is None:
            return []
        allocation.saved, key, reader = span.stop, self._keys(req), scheduled_req.start // PAGE_TOKENS
        return [place for group in self._groups for place in self._places(allocation, key, group, span, reader)]

    def _save(self, places: list[Place], epoch: int) -> None:
        if places and epoch == self._memory.cache.epoch:  # or a step before this one may have failed
            save(places, self._source.pools, self._shelves)

    def _places(
        self, allocation: KvAllocation, key: Callable[[int, int], bytes], group: int, span: range, reader: int
    ) -> list[Place]:
        """The pages in `span` that a lease holds while it computes from the page `reader` on."""
        first = max(span.start, reader - self._behind) if group == _WINDOW else span.start
        return [Place(key(group, page), group, allocation.page_tables[group][page]) for page in range(first, span.stop)]

    def _stored_span(self, key: Callable[[int, int], bytes], first: int, end: int) -> range:
        if _FULL in self._groups:
            end = next((page for page in range(first, end) if key(_FULL, page) not in self._shelves), end)
        if _WINDOW in self._groups:
            page = end
            while page > max(first, end - self._behind):
                page -= 1
                if key(_WINDOW, page) not in self._shelves:
                    end = page
        return range(first, end)

    def _keys(self, req: Request) -> Callable[[int, int], bytes]:
        """By group and page. An adapter counts by its content, and not by the name of this load of it."""
        salts = without_adapter(req.namespace)
        scope = scope_of(self._source.provenance(), self._source.adapter(req.spec.adapter), salts)
        return lambda group, page: key_of(scope, group, req.digests[page])


def _restore_of(req: Request) -> Restore:
    return cast(Restore, allocation_of(req).copies[-1])


class _SavedStep(Struct):
    step: LaunchedStep
    save: Callable[[], None]

    def result(self) -> StepResult:
        result = self.step.result()
        self.save()  # its pages are held until the commit, and no later step writes them
        return result


class _Saver:
    def __init__(self, runner: StepRunner, saves: deque[Callable[[], None]]) -> None:
        self.max_in_flight: Final = runner.max_in_flight
        self._runner = runner
        self._saves = saves

    def launch(self, plan: StepPlan) -> LaunchedStep:
        save = self._saves.popleft()
        return _SavedStep(self._runner.launch(plan), save)
