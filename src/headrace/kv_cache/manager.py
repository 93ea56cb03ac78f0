"""The KV cache manager: allocates batch slots and KV pages to requests, and frees them when that is safe."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, Final, NamedTuple

from msgspec import Struct

from headrace.core.cache_group import CacheKind
from headrace.core.chat_markers import NO_MARKERS, ChatMarkers
from headrace.core.info import Limits
from headrace.core.kv_allocation import KvAllocation, Namespace
from headrace.core.page_hashes import PageHashes
from headrace.core.request import Request
from headrace.core.snapshot import PoolStats
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.kv_cache.answer_window import AnswerWindowManager
from headrace.kv_cache.diffusion_blocks import DiffusionBlockManager, DiffusionBlocks
from headrace.kv_cache.full_attention import FullAttentionManager
from headrace.kv_cache.group_manager import GroupManager, allocation_of
from headrace.kv_cache.host_offload import HostOffloadManager
from headrace.kv_cache.recurrent_state import RecurrentStateManager
from headrace.kv_cache.sliding_window import SlidingWindowManager


class PrefixHit(NamedTuple):
    """A cached prefix. It is valid until the next allocation."""

    num_pages: int
    page_tables: list[list[int]]  # one for each cache group
    # The prefix that the primary group has. It is longer than the hit if another group lacks a checkpoint or a sliding
    # window there.
    matched_pages: int = 0


class _Release(Struct):
    """An allocation that its request has given up. It is freed once the step numbered `after_step` has ended."""

    allocation: KvAllocation
    tokens: list[int]
    page_hashes: PageHashes
    computed: int
    pin: str | None
    after_step: int


def max_cached_tokens(req: Request) -> int:
    """Returns the longest prefix cache hit that `req` can use.

    The last token is always computed, for its logits, and so is every token that a prompt logprob still needs.
    """
    next_logprob = req.next_prompt_logprob
    return min(len(req.tokens) - 1 if next_logprob is None else next_logprob, req.max_shared_tokens)


def _group_manager(index: int, limits: Limits, markers: ChatMarkers) -> GroupManager[Any]:
    spec = limits.pools[index]
    match spec.kind:
        case CacheKind.FULL | CacheKind.LATENT:
            if limits.block:
                return DiffusionBlockManager(index, spec, DiffusionBlocks(limits))
            return FullAttentionManager(index, spec)
        case CacheKind.SLIDING_WINDOW:
            return SlidingWindowManager(index, spec, limits.chunked_prefill_size)
        case CacheKind.ANSWER_WINDOW:
            return AnswerWindowManager(index, spec)
        case CacheKind.HOST_OFFLOADED:
            return HostOffloadManager(index, spec)
        case CacheKind.RECURRENT:
            return RecurrentStateManager(index, spec, markers)


class KvCacheManager:
    """Allocates KV pages in all of a model's cache groups at once, through one `GroupManager` for each.

    A request is admitted with `match_prefix`, `fits` and `admit`. It then grows with `allocate_for_extend` and
    `allocate_for_decode`, and ends with `release`, which leaves its full pages in the prefix cache.

    This class also owns what the groups share: the batch slots, the pins and the epoch. A *pin* keeps a finished
    request's pages locked under a name, so that a session's next turn finds them. Pins are dropped, oldest first,
    whenever a live request needs their pages. The *epoch* counts invalidations of the prefix cache. An allocation from
    an earlier epoch may hold outdated KV, so its pages are never cached.
    """

    def __init__(self, limits: Limits, prefix_cache: bool, markers: ChatMarkers = NO_MARKERS) -> None:
        self.groups: Final = [_group_manager(index, limits, markers) for index in range(len(limits.pools))]
        primary = self.groups[0]
        # The first group must have a radix tree, because KV events and weight versions refer to its pages.
        assert isinstance(primary, FullAttentionManager)
        self.tree: Final = primary.tree  # the source of KV events
        self.recurrent: Final = next((group for group in self.groups if isinstance(group, RecurrentStateManager)), None)
        self.can_rewind: Final = all(group.can_rewind for group in self.groups)
        self.free_batch_slots = list(reversed(range(limits.max_running_requests)))
        self.releases = 0  # a counter that rises whenever a request that did not fit might fit now
        self.epoch = 0  # the number of times that the prefix cache has been invalidated
        self.steps_launched = 0
        self._prefix_cache = prefix_cache
        self._can_cache = all(group.caches_prefixes for group in self.groups)
        self._skipping_groups = [group for group in self.groups if group.skips_pages]
        # The pins by name, least recently used first. A new pin is None until its request's last step has ended.
        self._pins: dict[str, KvAllocation | None] = {}
        self._pending_releases: deque[_Release] = deque()
        self._allocation_serials = count()

    def namespace(self, req: Request) -> Namespace | None:
        """Returns the prefix cache namespace in which `req` finds and shares pages, or None if it shares none.

        With prefix caching disabled, a session still reuses its own KV, in a namespace that is named after its pin.
        """
        if not self._can_cache:
            return None
        if self._prefix_cache:
            return req.namespace
        return None if req.params.pin is None else (req.params.pin, *req.namespace)

    def shared_in(self, allocation: KvAllocation) -> Namespace | None:
        """Returns the namespace in which the allocation's KV may be shared, or None if it may not be."""
        return allocation.namespace if allocation.epoch == self.epoch else None

    def match_prefix(self, req: Request) -> PrefixHit:
        """Returns the longest cached prefix from which every group can resume.

        The groups are asked in turn, and each may shorten the prefix. A sliding-window group needs the pages just
        before the prefix's end, so it may be able to resume from a long prefix and not from a shorter one. The groups
        are therefore asked again until all of them return the same length.
        """
        if (namespace := self.namespace(req)) is None:
            return PrefixHit(0, [[] for _ in self.groups])
        num_pages, matched_pages = max_cached_tokens(req) // PAGE_TOKENS, 0
        while True:
            tables = []
            for group in self.groups:
                tables.append(group.match_prefix(req, namespace, num_pages))
                num_pages = len(tables[-1])
            matched_pages = max(matched_pages, len(tables[0]))
            if len(tables[0]) == num_pages:
                return PrefixHit(num_pages, tables, matched_pages)

    def awaits_checkpoint(self, req: Request, hit: PrefixHit) -> bool:
        """Returns whether `hit` will be longer once the planned steps have committed their checkpoints.

        KV pages are shared as soon as they are planned, but a recurrent state only after it is computed. A request that
        waits one step for it, such as a prompt's second sample, does not compute the prefix again.
        """
        if self.recurrent is None or (namespace := self.namespace(req)) is None:
            return False
        return self.recurrent.is_writing(req, namespace, range(hit.matched_pages, hit.num_pages, -1))

    def fits(self, req: Request, hit: PrefixHit, beside: Sequence[Request], without: Sequence[Request] = ()) -> bool:
        """Returns whether `req` can be admitted with the prefix `hit`. Pinned pages count as free.

        The running requests in `beside` must keep room to grow. Those in `without` count as already retracted.
        """
        released = [*map(allocation_of, without), *self.pins()]
        return bool(self.free_batch_slots or without) and all(
            group.fits(req, hit.page_tables[group.index], beside, released) for group in self.groups
        )

    def admit(self, req: Request, hit: PrefixHit) -> None:
        """Allocates a batch slot and each group's first pages to a request that `fits`."""
        group_allocations = tuple(group.acquire(hit.page_tables[group.index]) for group in self.groups)
        for group, pages in zip(self.groups, group_allocations, strict=True):
            missing_pages = group.admission_pages(req) - len(pages.table)
            while group.available < missing_pages:
                self.unpin(self._oldest_pin_beyond(group, pages.table))
            for _ in range(missing_pages):
                group.append_page(pages)
        serial, tables = next(self._allocation_serials), tuple(pages.table for pages in group_allocations)
        batch_slot = self.free_batch_slots.pop()
        req.allocation = KvAllocation(
            serial, batch_slot, group_allocations, tables, self.namespace(req), self.epoch, hit.matched_pages
        )
        req.computed = req.scheduled = hit.num_pages * PAGE_TOKENS

    def allocate_for_external_kv(self, req: Request, page: int) -> bool:
        """Allocates pages for KV that comes from another worker or from HiCache.

        `page` is the page table index at which `req` will start to compute. The KV before it is copied in.

        Returns False, allocating nothing, if there is no room.
        """
        held = list(zip(self.groups, allocation_of(req).groups, strict=True))
        if not self._unpin_until(lambda: all(group.has_room_for_external_kv(pages, page) for group, pages in held)):
            return False
        for group, pages in held:
            group.allocate_for_external_kv(pages, page)
        return True

    def allocate_for_extend(self, req: Request, tokens: int) -> int:
        """Allocates slots for a prefill chunk of up to `tokens` tokens. Returns how many can be computed now."""
        allocation, end = allocation_of(req), min(req.scheduled + tokens, len(req.tokens))
        held = list(zip(self.groups, allocation.groups, strict=True))
        self._unpin_until(lambda: all(group.available >= group.pages_for_extend(pages, end) for group, pages in held))
        return self.allocate_lookahead(allocation, end) - req.scheduled

    def allocate_for_decode(self, reqs: Sequence[Request]) -> bool:
        """Gives each request a KV slot for its next token. Returns False, giving none, if pages are short."""
        to_extend = []
        for group in self.groups:
            if allocations := group.pages_for_decode(reqs):
                while group.available < len(allocations):
                    if not self._unpin_oldest():
                        return False
                to_extend.append((group, allocations))
        for group, allocations in to_extend:
            for pages in allocations:
                group.append_page(pages)
        return True

    def allocate_lookahead(self, allocation: KvAllocation, end: int) -> int:
        """Allocates slots up to position `end` from free or evictable pages. Returns the position reached."""
        for group in self.groups:
            end = group.allocate_up_to(allocation.groups[group.index], end)
        return end

    def free_lookahead(self, allocation: KvAllocation, end: int) -> None:
        """Frees the pages past position `end`, which rejected draft tokens used."""
        for group in self.groups:
            group.truncate(allocation.groups[group.index], pages_for(end))

    def cache_pages(self, req: Request) -> None:
        """Adds the full pages of the request's planned prefill chunks to the prefix cache.

        This happens before the pages are computed, so that requests that arrive together compute a common prefix only
        once.
        """
        allocation = allocation_of(req)
        if (namespace := self.shared_in(allocation)) is not None:
            num_pages = min(req.scheduled, req.max_shared_tokens) // PAGE_TOKENS
            for group in self.groups:
                group.cache_pages(allocation.groups[group.index], namespace, req, num_pages)

    def remove_skipped_pages(self, reqs: Iterable[Request]) -> None:
        """Called after each commit, to free the pages that these requests will not read again."""
        if self._skipping_groups:
            reqs = list(reqs)
            for group in self._skipping_groups:
                self.releases += group.remove_skipped_pages(reqs)

    def release(self, req: Request, pin: str | None = None) -> None:
        """Takes the allocation from `req` now, and frees it once no in-flight step touches it.

        With a `pin`, the computed pages stay locked under that name. They replace any pages that were pinned under the
        name before.
        """
        computed = min(req.computed, req.max_shared_tokens)
        if not self._can_cache:
            pin = None
        release = _Release(allocation_of(req), req.tokens, req.page_hashes, computed, pin, self.steps_launched)
        while release.allocation.copies:
            release.allocation.copies.pop().revoke()
        if pin is not None:
            self._pins[pin] = self._pins.pop(pin, None)  # This makes it the most recently used pin.
        if req.scheduled > req.computed:
            self._pending_releases.append(release)
        else:
            self._complete_release(release)
        req.allocation = None
        req.computed = req.scheduled = 0

    def unpin(self, pin: str) -> None:
        if allocation := self._pins.pop(pin, None):
            self._free(allocation)
            self.releases += 1

    def invalidate(self) -> None:
        """Empties the prefix cache. KV that existing allocations go on to compute is never shared either."""
        for pin in list(self._pins):
            self.unpin(pin)
        for group in self.groups:
            group.invalidate()
        self.epoch += 1
        self.releases += 1

    def step_launched(self) -> int:
        """Counts a launched step, and returns its number for `step_ended`."""
        self.steps_launched += 1
        return self.steps_launched

    def step_ended(self, step: int) -> None:
        """Frees the released allocations that were waiting for this step or an earlier one."""
        while self._pending_releases and self._pending_releases[0].after_step <= step:
            self._complete_release(self._pending_releases.popleft())

    def pins(self) -> Iterator[KvAllocation]:
        return filter(None, self._pins.values())

    def awaiting_steps(self) -> list[KvAllocation]:
        """Returns the allocations that were released, but that an in-flight step may still touch."""
        return [release.allocation for release in self._pending_releases]

    def stats(self) -> tuple[PoolStats, ...]:
        pools: tuple[PoolStats, ...] = ()
        for group in self.groups:
            unit = 1 if group is self.recurrent else PAGE_TOKENS
            capacity, free, evictable = group.pool.capacity * unit, len(group.pool) * unit, group.num_evictable * unit
            used = capacity - free - evictable
            pools += (PoolStats(capacity, free, evictable, used, len(self._pins), group.spec.kind),)
        return pools

    def _oldest_pin_beyond(self, group: GroupManager[Any], hit: list[int]) -> str:
        """Returns the oldest pin that holds pages outside `hit`, the prefix cache hit of the request being admitted.

        That request has just locked the pages of `hit`. Dropping a pin that holds only those pages, such as the pin of
        the request's own session, would therefore free nothing.
        """
        pinned = ((pin, group.of(allocation).held) for pin, allocation in self._pins.items() if allocation)
        return next(pin for pin, held in pinned if held != hit[: len(held)])

    def _unpin_oldest(self) -> bool:
        if not self._pins:
            return False
        self.unpin(next(iter(self._pins)))
        return True

    def _unpin_until(self, is_enough: Callable[[], bool]) -> bool:
        while not is_enough():
            if not self._unpin_oldest():
                return False
        return True

    def _complete_release(self, release: _Release) -> None:
        """Caches a released allocation's full pages, frees its batch slot, and then pins or unlocks the pages."""
        allocation, num_pages = release.allocation, release.computed // PAGE_TOKENS
        namespace = self.shared_in(allocation)
        for group, pages in zip(self.groups, allocation.groups, strict=True):
            num_pages = group.cache_finished(pages, namespace, release.tokens, release.page_hashes, num_pages)
        self.free_batch_slots.append(allocation.batch_slot)
        self.releases += 1
        if release.pin is not None and release.pin in self._pins:
            self.unpin(release.pin)
            self._pins[release.pin] = allocation
        else:
            self._free(allocation)

    def _free(self, allocation: KvAllocation) -> None:
        for group, pages in zip(self.groups, allocation.groups, strict=True):
            group.free(pages)
