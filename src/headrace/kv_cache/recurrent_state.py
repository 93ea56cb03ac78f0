"""The manager of a recurrent cache group, as in Mamba2 or a gated delta net."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec import field

from headrace.core.cache_group import PoolSpec
from headrace.core.chat_markers import ChatMarkers
from headrace.core.kv_allocation import GroupAllocation, KvAllocation, Namespace
from headrace.core.page_hashes import PageHashes
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, StateUpdate
from headrace.kv_cache.checkpoint_cache import Checkpoint, CheckpointCache, CheckpointKey, Priority
from headrace.kv_cache.checkpoint_policy import CheckpointPlan
from headrace.kv_cache.group_manager import GroupManager, allocation_of


class _PendingCheckpoint(NamedTuple):
    """A checkpoint that an in-flight step writes."""

    slot: int
    priority: Priority
    key: CheckpointKey | None  # None if the prefix ends in a token that is still being sampled


class StateAllocation(GroupAllocation, eq=False):
    """A request's state slots. `table` has one entry, the slot of its live state. Checkpoints are counted in pages."""

    # The checkpoint that the first step starts from, until that step commits. In a pin, the sequence's last checkpoint.
    locked: Checkpoint | None = None
    # The number of tokens in the live state once the planned steps have run, or None before the first step is planned.
    # Accepted draft tokens are not included until the next step replays them.
    position: int | None = None
    plan: CheckpointPlan | None = None  # set when the first chunk is planned, unless the state may not be shared
    pending: dict[int, _PendingCheckpoint] = field(default_factory=dict)
    path: set[int] = field(default_factory=set)  # the checkpoints along this sequence; some may have been evicted

    @property
    def held(self) -> list[int]:
        return self.private + ([self.locked.slot] if self.locked else [])

    @property
    def private(self) -> list[int]:
        return self.table + [each.slot for each in self.pending.values()]


class RecurrentStateManager(GroupManager[StateAllocation]):
    """Gives each request one slot for its live state, and keeps checkpoints of that state in the rest of the pool.

    A state cannot be truncated, so a prefix hit must end exactly at a checkpoint. A step writes checkpoints as it
    passes their positions, and they enter the cache when it commits. `checkpoint_policy.py` chooses those of a prompt.
    Each step also checkpoints the last page boundary that it crosses, because any token may turn out to be the last.
    The checkpoints that this leaves behind are thinned out as the sequence grows.

    Checkpoints are optional. One is skipped if there is no slot for it, and a new request may evict any of them.
    """

    can_rewind = False

    def __init__(self, index: int, spec: PoolSpec, markers: ChatMarkers) -> None:
        assert spec.state_slots >= 2, "a request that runs alone needs its live state and the checkpoint that it hit"
        super().__init__(index, spec)
        self.checkpoints: Final = CheckpointCache(self.pool)
        self._markers = markers
        self._pending_keys: set[CheckpointKey] = set()

    @property
    def num_evictable(self) -> int:
        return self.checkpoints.num_evictable

    def match_prefix(self, req: Request, namespace: Namespace, max_pages: int) -> list[int]:
        """Returns a table that ends with the slot of the latest checkpoint. Its other entries are never read."""
        for num_pages in range(max_pages, 0, -1):
            if checkpoint := self._find(namespace, req.page_hashes, num_pages):
                return [checkpoint.slot] * num_pages
        return []

    def is_writing(self, req: Request, namespace: Namespace, num_pages: range) -> bool:
        """Returns whether a planned step writes a checkpoint of `req` at any of these prefix lengths."""
        return any((namespace, req.page_hashes[each - 1]) in self._pending_keys for each in num_pages)

    def fits(self, req: Request, hit: list[int], beside: Sequence[Request], released: Sequence[KvAllocation]) -> bool:
        source = self.checkpoints.in_slot(hit[-1]) if hit else None
        others = list(map(self.of, released))
        unlocks = Counter(other.locked for other in others if other.locked and other.locked is not source)
        freed = sum(len(other.private) for other in others) + sum(each.locks == unlocks[each] for each in unlocks)
        # `available` includes the checkpoint that was hit if it is evictable, but admission is about to lock it.
        return self.available + freed > (source is not None and not source.locks)

    def acquire(self, hit: list[int]) -> StateAllocation:
        if not hit:
            return StateAllocation([])
        source = self.checkpoints.in_slot(hit[-1])
        self.checkpoints.lock(source)
        source.hits += 1
        self.checkpoints.touch(source, Priority.SHARED if source.hits > 1 else max(source.priority, Priority.LIKELY))
        return StateAllocation([], source)

    def admission_pages(self, req: Request) -> int:
        return 1

    def append_page(self, pages: StateAllocation) -> None:
        slot = self.checkpoints.take_slot(max(Priority))
        assert slot is not None
        pages.table.append(slot)

    def pages_for_extend(self, pages: StateAllocation, end: int) -> int:
        """Asks for a quarter of the pool, so that idle sessions cannot pin every slot that a checkpoint might take."""
        return self.pool.capacity // 4

    def pages_for_decode(self, reqs: Sequence[Request]) -> list[StateAllocation]:
        return []

    def allocate_up_to(self, pages: StateAllocation, end: int) -> int:
        return end

    def allocate_for_external_kv(self, pages: StateAllocation, page: int) -> None:
        """The state is copied into the live slot, so the request no longer starts from a checkpoint."""
        self._unlock(pages)

    def cache_pages(self, pages: StateAllocation, namespace: Namespace, req: Request, num_pages: int) -> None:
        """Reserves the chunk's likely checkpoints at once, so that the next request in the queue can wait for them."""
        if pages.plan is None:
            pages.plan = self._plan(pages, namespace, req)
        first = req.computed // PAGE_TOKENS if pages.position is None else pages.position // PAGE_TOKENS + 1
        for checkpoint, priority in pages.plan.priorities.items():
            if first <= checkpoint <= num_pages and priority > Priority.SPARE:
                self._reserve(pages, namespace, req, checkpoint, priority)

    def plan_step(self, req: Request, namespace: Namespace | None, start: int) -> StateUpdate | None:
        """Returns what the step that has just been planned from position `start` does beyond advancing the live state.

        This runs after the step's admissions, so that spare checkpoints take only the slots that those have left.
        `namespace` is None if the request's state may not be shared.
        """
        pages = self.of(allocation_of(req))
        is_first = pages.position is None
        position, pages.position = start if pages.position is None else pages.position, req.scheduled
        crossed = range(position // PAGE_TOKENS + 1, min(req.scheduled, req.max_shared_tokens) // PAGE_TOKENS + 1)
        if not (is_first or crossed or position < start):
            return None
        if namespace is not None and pages.plan and crossed:
            # A step that is still in flight may end the request, which then needs the checkpoint before this one.
            if req.computed == start:
                self._supersede(pages, namespace, req, crossed[0] - 1)
            # A checkpoint after dropped reasoning saves one answer at most, so it may not evict a whole chat's.
            in_answer = crossed[-1] * PAGE_TOKENS >= req.prompt_length
            is_spare = pages.plan.is_dropped(crossed[-1]) and in_answer and req.params.pin is None
            self._reserve(pages, namespace, req, crossed[-1], Priority.SPARE if is_spare else Priority.LIKELY)
            plan = pages.plan.priorities
            for checkpoint in crossed[:-1]:
                # No plan covers replayed draft tokens, and so near the end every page needs a checkpoint.
                if checkpoint in plan or position < start:
                    self._reserve(pages, namespace, req, checkpoint, plan.get(checkpoint, Priority.SPARE))
        # The other pending checkpoints belong to an earlier step that is still in flight.
        written = sorted(each for each in pages.pending if is_first or each in crossed)
        return StateUpdate(
            pages.locked.slot if is_first and pages.locked else None,
            start - position,
            [(checkpoint * PAGE_TOKENS, pages.pending[checkpoint].slot) for checkpoint in written],
        )

    def commit_step(self, req: Request, namespace: Namespace | None, update: StateUpdate) -> bool:
        """Caches the checkpoints that a step has written. Returns whether a waiting request might now fit."""
        pages = self.of(allocation_of(req))
        was_short = self.available < 2
        self._unlock(pages)
        for position, _ in update.checkpoints:
            slot, priority, key = pages.pending.pop(position // PAGE_TOKENS)
            self._pending_keys -= {key}
            if namespace is None:
                self.pool.give_back([slot])
            else:
                self.checkpoints.insert((namespace, req.page_hashes[position // PAGE_TOKENS - 1]), slot, priority)
        if namespace is not None and update.checkpoints:
            self._thin(pages, namespace, req, update.checkpoints[-1][0] // PAGE_TOKENS)
        return was_short

    def cache_finished(
        self,
        pages: StateAllocation,
        namespace: Namespace | None,
        tokens: list[int],
        page_hashes: PageHashes,
        num_pages: int,
    ) -> int:
        """Frees the live state, and locks the last checkpoint in its place, for a session to pin."""
        self.pool.give_back(pages.private)
        self._pending_keys -= {each.key for each in pages.pending.values()}
        pages.table.clear()
        pages.pending.clear()
        self._unlock(pages)
        if namespace is not None:
            for last in sorted((each for each in pages.path if each <= num_pages), reverse=True):
                if checkpoint := self._find(namespace, page_hashes, last):
                    pages.locked = checkpoint
                    self.checkpoints.lock(checkpoint)
                    if not (pages.plan and pages.plan.is_dropped(last)):
                        self.checkpoints.touch(checkpoint, max(checkpoint.priority, Priority.LIKELY))
                    break
        return num_pages

    def free(self, pages: StateAllocation) -> None:
        self._unlock(pages)

    def invalidate(self) -> None:
        self.checkpoints.clear()

    def has_slots(self, pages: StateAllocation, tokens: int) -> bool:
        return len(pages.table) == 1

    def is_consistent(self, allocations: Sequence[StateAllocation]) -> bool:
        locks = Counter(each.locked for each in allocations if each.locked)
        private = (slot for each in allocations for slot in each.private)
        slots = sorted([*self.pool, *(each.slot for each in self.checkpoints), *private])
        pending_keys = {pending.key for each in allocations for pending in each.pending.values()} - {None}
        return (
            slots == list(range(self.pool.capacity))
            and dict(locks) == {each: each.locks for each in self.checkpoints if each.locks}
            and self.num_evictable == sum(not each.locks for each in self.checkpoints)
            and pending_keys == self._pending_keys
        )

    def _find(self, namespace: Namespace, page_hashes: PageHashes, num_pages: int) -> Checkpoint | None:
        return self.checkpoints.find((namespace, page_hashes[num_pages - 1]))

    def _plan(self, pages: StateAllocation, namespace: Namespace, req: Request) -> CheckpointPlan:
        """Plans the prompt's checkpoints, and marks those that earlier requests left along it as recently used."""
        start = req.computed // PAGE_TOKENS
        # The earliest checkpoints have the widest gaps and so save the most work. They are touched last.
        for num_pages in range(start, 0, -1):
            if checkpoint := self._find(namespace, req.page_hashes, num_pages):
                pages.path.add(num_pages)
                self.checkpoints.touch(checkpoint, checkpoint.priority)
        # The KV that a retracted request finds is its own, and shows no fork.
        fork = 0 if req.num_retractions else allocation_of(req).matched_pages
        return CheckpointPlan(req.tokens, req.prompt_length, start, fork, self._markers)

    def _reserve(
        self, pages: StateAllocation, namespace: Namespace, req: Request, num_pages: int, priority: Priority
    ) -> None:
        """Takes a slot for a checkpoint, unless it exists, another step writes it, or no slot can be had."""
        if num_pages in pages.pending:
            return
        pages.path.add(num_pages)
        key = (namespace, req.page_hashes[num_pages - 1]) if num_pages * PAGE_TOKENS <= len(req.tokens) else None
        if key and (checkpoint := self.checkpoints.find(key)):
            self.checkpoints.touch(checkpoint, max(checkpoint.priority, priority))
        elif key not in self._pending_keys and (slot := self.checkpoints.take_slot(priority)) is not None:
            pages.pending[num_pages] = _PendingCheckpoint(slot, priority, key)
            if key:
                self._pending_keys.add(key)

    def _supersede(self, pages: StateAllocation, namespace: Namespace, req: Request, num_pages: int) -> None:
        """Demotes the answer's checkpoint at `num_pages`, so that the next one can take its slot in a full pool."""
        assert pages.plan is not None
        if num_pages * PAGE_TOKENS < req.prompt_length or num_pages in pages.plan.likely:
            return
        checkpoint = self._find(namespace, req.page_hashes, num_pages)
        if checkpoint and checkpoint.priority is not Priority.SHARED:
            self._demote(pages.plan, num_pages, checkpoint)

    def _demote(self, plan: CheckpointPlan, num_pages: int, checkpoint: Checkpoint) -> None:
        if plan.is_dropped(num_pages):
            self.checkpoints.evict_first(checkpoint)
        else:
            self.checkpoints.touch(checkpoint, Priority.SPARE)

    def _thin(self, pages: StateAllocation, namespace: Namespace, req: Request, newest: int) -> None:
        """Ranks the sequence's checkpoints for eviction, and frees those that now lie closer than they need to."""
        plan = pages.plan
        assert plan is not None
        passed = sorted(each for each in pages.path if each <= newest)
        found = {each: checkpoint for each in passed if (checkpoint := self._find(namespace, req.page_hashes, each))}
        # The checkpoint before a likely one stands in for it if it is missing.
        positions = [0, *found]
        nearest = (positions[bisect_right(positions, each) - 1] for each in plan.likely if each <= newest)
        likely = list(filter(None, nearest))
        removable = set()
        # The earliest checkpoints have the widest gaps and so save the most work. They are touched last.
        for num_pages, checkpoint in reversed(found.items()):
            if num_pages == newest or num_pages in likely or checkpoint.priority is Priority.SHARED:
                continue
            self._demote(plan, num_pages, checkpoint)
            if not checkpoint.locks:
                removable.add(num_pages)
        for num_pages in likely:
            self.checkpoints.touch(found[num_pages], max(found[num_pages].priority, Priority.LIKELY))
        for num_pages in plan.redundant(list(found), removable, len(req.tokens)):
            self.checkpoints.drop(found.pop(num_pages))
        pages.path -= set(passed) - found.keys()

    def _unlock(self, pages: StateAllocation) -> None:
        if pages.locked:
            self.checkpoints.unlock(pages.locked)
            pages.locked = None
