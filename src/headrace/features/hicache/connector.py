"""HiCache's KV connector: decides which pages are saved after each step, and which are restored for a request."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, cast

from msgspec import Struct

from headrace.core.kv_allocation import KvAllocation, without_adapter
from headrace.core.kv_store import KvStores
from headrace.core.list_kind import ListKind
from headrace.core.messages import RestoredPrefix, WeightSpan
from headrace.core.request import Request
from headrace.core.step import (
    PAGE_TOKENS,
    LaunchedStep,
    ScheduledRequest,
    StateUpdate,
    StepPlan,
    StepResult,
    StepRunner,
    pages_for,
)
from headrace.features.hicache.copies import PageRef, Restore, save
from headrace.features.hicache.file_format import key_of, scope_of
from headrace.features.hicache.host_cache import HostCache
from headrace.kv_cache.group_manager import allocation_of
from headrace.kv_cache.manager import max_cached_tokens
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.plugin import KvConnector, Lifecycle, Start, StepObserver
from headrace.scheduler.request_list import move
from headrace.scheduler.scheduler import Scheduler
from headrace.utils.integers import ceil_div


class CacheSource(Struct, frozen=True):
    """What HiCache needs of a model: its KV pools, and hashes that change with each weight or adapter update."""

    pools: KvStores
    provenance: Callable[[], bytes]
    adapter: Callable[[int], bytes]  # the hash of the adapter in a given LoRA slot


class HiCache(KvConnector, StepObserver, Lifecycle):
    """Saves KV pages to the host cache, and restores them for requests whose prefix the device no longer has.

    Pages are saved as they are computed (write-through), so eviction never waits and a restart finds them. `after_plan`
    lists the pages that a step completes, and they are copied when the step's result is collected.

    When a request is admitted, `take_admitted` looks for stored pages that continue its prefix hit. If there are any,
    the request waits in `RESTORING` while another thread copies them. `resume_prefill` then lets it compute the rest of
    its prompt.

    A recurrent state is stored under the key of the page at whose end it was checkpointed. A prefix can be restored
    only up to such a page, so the group behaves like a sliding window of one page.
    """

    def __init__(self, source: CacheSource, host_cache: HostCache, start: Start, scheduler: Scheduler) -> None:
        self._source = source
        self._host_cache = host_cache
        self._start = start
        self._scheduler = scheduler
        self._lists = scheduler.lists
        self._restoring = scheduler.lists[ListKind.RESTORING]
        self._kv_cache = scheduler.kv_cache
        page_bytes = [pool.layout.page_bytes for pool in source.pools()]
        self._groups = [group for group, nbytes in enumerate(page_bytes) if nbytes]
        pools, self._states = scheduler.config.limits.pools, scheduler.kv_cache.recurrent
        self._kv_groups = [group for group in self._groups if not pools[group].state_slots]
        kv_bytes = [page_bytes[group] for group in self._kv_groups] or [1]
        # The limit on the pages that are saved for one request. Any more would evict the request's own first pages.
        self._max_pages = host_cache.room_for(kv_bytes)
        # For each sliding-window cache group, the number of earlier pages that a page's first token attends to.
        self._window_pages = {
            group: pages_for(pools[group].window - 1) for group in self._groups if pools[group].sliding_window
        }
        if self._states:
            self._window_pages[self._states.index] = 1
            # Apart from the checkpoints that are likely to be used, states take no more room than the KV between them.
            self._pages_per_state = ceil_div(page_bytes[self._states.index], sum(kv_bytes))
        # For each step that is planned but not yet launched, the function that saves its pages.
        self._saves: deque[Callable[[], None]] = deque()
        self._wake: Callable[[], None] = lambda: None

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        self._wake = wake
        return _Saver(runner, self._saves)

    def close(self) -> None:
        self._host_cache.close()

    def delays_admission(self, req: Request, hit_pages: int) -> bool:
        """Whether another request is restoring the page that follows this request's `hit_pages` of cached prefix.

        If so, this request should wait, because it will then find a longer prefix in the prefix cache.
        """
        page = hit_pages
        return page < max_cached_tokens(req) // PAGE_TOKENS and any(
            page in _restore_of(other).span
            and other.namespace == req.namespace
            and other.page_hashes[page] == req.page_hashes[page]
            for other in self._restoring
        )

    def take_admitted(self, req: Request) -> bool:
        """Starts restoring the stored pages that continue the request's prefix hit. Returns whether a restore began."""
        allocation, key = allocation_of(req), self._keys(req)
        span = self._stored_span(key, req.computed // PAGE_TOKENS, max_cached_tokens(req) // PAGE_TOKENS)
        if not (span and self._kv_cache.allocate_for_external_kv(req, span.stop)):
            return False
        refs = [ref for group in self._kv_groups for ref in self._page_refs(allocation, key, group, span, span.stop)]
        if self._states:
            group = self._states.index
            refs.append(PageRef(key(group, span[-1]), group, allocation.page_tables[group][0]))
        restore = Restore(span, refs)
        allocation.copies.append(restore)
        if versions := self._scheduler.plugins.find(KvVersions):
            version = self._scheduler.outbox.weight_version
            versions.adopt(allocation.pages, [WeightSpan(version, req.computed, span.stop * PAGE_TOKENS)])
        move([req], self._lists.chunked, self._restoring)
        self._start(partial(restore.run, self._source.pools, self._host_cache, self._wake))
        return True

    def resume_prefill(self) -> Request | None:
        """Returns a request whose restore has ended, after moving it back to the list of chunked prefills, or None."""
        for req in [req for req in self._restoring if _restore_of(req).done]:
            restore = _restore_of(req)
            is_complete = restore.restored_pages == len(restore.refs)
            if not is_complete and (self._window_pages or len(self._groups) > 1):
                # A partial restore can be used only with a single full-attention cache group. Otherwise, resuming from
                # the shorter prefix would need sliding-window pages that the request does not hold, or pages of a cache
                # group that the copy never reached.
                self._scheduler.admission.retract(req)
                continue
            allocation_of(req).copies.remove(restore)
            tokens = (len(restore.span) if is_complete else restore.restored_pages) * PAGE_TOKENS
            req.computed = req.scheduled = req.computed + tokens
            if not req.num_retractions and req.computed > req.cached_tokens:
                self._scheduler.stats.restored(req, RestoredPrefix(restore.tier, tokens))
            move([req], self._restoring, self._lists.chunked)
            return req
        return None

    def on_kv_outdated(self) -> None:
        for req in list(self._restoring):
            self._scheduler.admission.retract(req)

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        if plan.is_empty:
            return
        refs: list[PageRef] = []
        for serial, scheduled_req in zip(serials, plan.scheduled_reqs, strict=True):
            req = self._lists.decoding.get(serial) or self._lists.require(serial)
            refs += self._to_save(req, scheduled_req)
            if scheduled_req.state_update:
                refs += self._states_to_save(req, scheduled_req.start, scheduled_req.state_update)
        self._saves.append(partial(self._save, refs, self._kv_cache.epoch))

    def _to_save(self, req: Request, scheduled_req: ScheduledRequest) -> list[PageRef]:
        """Returns the request's full pages that should be saved after this step.

        These are usually the pages not yet saved. The last prefill chunk lists the prompt from its first page, so that
        the pages that are already stored become the most recently used.
        """
        allocation = allocation_of(req)
        first = 0 if scheduled_req.start < req.prompt_length <= req.scheduled else allocation.saved
        shareable_tokens = min(req.scheduled, len(req.tokens), req.max_shared_tokens)
        span = range(first, min(shareable_tokens // PAGE_TOKENS, self._max_pages))
        if not span or self._kv_cache.shared_in(allocation) is None:
            return []
        allocation.saved = span.stop
        key, from_page = self._keys(req), scheduled_req.start // PAGE_TOKENS
        return [ref for group in self._kv_groups for ref in self._page_refs(allocation, key, group, span, from_page)]

    def _states_to_save(self, req: Request, start: int, update: StateUpdate) -> list[PageRef]:
        """Returns the checkpoints to save after this step, among those that it writes and the one it starts from."""
        allocation = allocation_of(req)
        if self._states is None or self._kv_cache.shared_in(allocation) is None:
            return []
        group, plan = self._states.index, self._states.of(allocation).plan
        assert plan is not None
        source = [] if update.source is None else [(start, update.source)]
        slots = {position // PAGE_TOKENS: slot for position, slot in (*source, *update.checkpoints)}
        # A checkpoint has no key yet if its last token is still being sampled.
        max_pages = min(len(req.tokens) // PAGE_TOKENS, self._max_pages)
        return [
            PageRef(self._keys(req)(group, num_pages - 1), group, slot)
            for num_pages, slot in slots.items()
            if num_pages <= max_pages and (plan.is_likely(num_pages) or num_pages % self._pages_per_state == 0)
        ]

    def _save(self, refs: list[PageRef], epoch: int) -> None:
        # The epoch changes when the prefix cache is invalidated. If that has happened since this step was planned, an
        # earlier step may have failed, so these pages cannot be trusted.
        if refs and epoch == self._kv_cache.epoch:
            save(refs, self._source.pools, self._host_cache)

    def _page_refs(
        self, allocation: KvAllocation, key: Callable[[int, int], bytes], group: int, span: range, from_page: int
    ) -> list[PageRef]:
        """Returns one cache group's pages in `span`, which is a range of indexes in the request's page table.

        A sliding-window group omits the pages that lie before the sliding window of page `from_page`, because a request
        that computes from that page on does not hold them.
        """
        first = max(span.start, from_page - self._window_pages.get(group, from_page))
        return [
            PageRef(key(group, page), group, allocation.page_tables[group][page]) for page in range(first, span.stop)
        ]

    def _stored_span(self, key: Callable[[int, int], bytes], first: int, end: int) -> range:
        """Returns the longest range of page indexes, from `first` up to `end`, that every cache group can restore.

        A sliding-window group needs only the pages just before the end of the range. When one group shortens the range,
        another may therefore need different pages, so the groups are asked again until none shortens it.
        """
        while True:
            longest = end
            for group in self._groups:
                end = self._stored_end(key, group, first, end)
            if end == longest or len(self._groups) == 1:
                return range(first, end)

    def _stored_end(self, key: Callable[[int, int], bytes], group: int, first: int, end: int) -> int:
        """Returns the highest page index, up to `end`, from which prefill could resume in one cache group.

        A full-attention group needs every page from `first` to that index to be stored. A sliding-window group needs
        only the pages in the sliding window before that index.
        """
        if group not in self._window_pages:
            return next((page for page in range(first, end) if key(group, page) not in self._host_cache), end)
        page = end
        while page > max(first, end - self._window_pages[group]):
            page -= 1
            if key(group, page) not in self._host_cache:
                end = page
        return end

    def _keys(self, req: Request) -> Callable[[int, int], bytes]:
        """Returns a function that gives the host cache's key for a cache group and a page index of this request.

        The key depends on the adapter's weights instead of its name or slot, which another adapter may have later.
        """
        salts = without_adapter(req.namespace)
        scope = scope_of(self._source.provenance(), self._source.adapter(req.params.adapter), salts)
        return lambda group, page: key_of(scope, group, req.page_hashes[page])


def _restore_of(req: Request) -> Restore:
    return cast(Restore, allocation_of(req).copies[-1])


class _SavedStep(Struct):
    step: LaunchedStep
    save: Callable[[], None]

    def result(self) -> StepResult:
        result = self.step.result()
        # The pages are safe to read without the scheduler's lock. They stay allocated until this step is committed, and
        # they are full pages or checkpoints, so no later step writes to them.
        self.save()
        return result


class _Saver:
    """Wraps a `StepRunner`, so that each step's pages are saved when its result is collected."""

    def __init__(self, runner: StepRunner, saves: deque[Callable[[], None]]) -> None:
        self.max_in_flight: Final = runner.max_in_flight
        self._runner = runner
        self._saves = saves

    def launch(self, plan: StepPlan) -> LaunchedStep:
        save = self._saves.popleft()
        return _SavedStep(self._runner.launch(plan), save)
