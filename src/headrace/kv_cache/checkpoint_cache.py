"""The prefix cache of a recurrent group: checkpoints of its state by prefix, with segmented LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterator
from enum import IntEnum
from typing import Final

from msgspec import Struct

from headrace.core.kv_allocation import Namespace
from headrace.kv_cache.page_pool import PagePool

CheckpointKey = tuple[Namespace, bytes]  # a namespace, and the page hash of the prefix

# In a small pool, resuming chats matters more than cheap edits, so likely checkpoints may take more than half of it.
_SMALL_POOL_LIKELY_SLOTS: Final = 8
_ONE_CHAT_LIKELY_SLOTS: Final = 3  # after the system prompt, after the prompt and after the answer


class Priority(IntEnum):
    """How likely a checkpoint is to be used. The lowest priority is evicted first."""

    SPARE = 0  # useful only if the text after it is edited
    LIKELY = 1  # where the next turn of a chat, or another sample of a prompt, would resume
    SHARED = 2  # where several sequences have diverged already, as after a system prompt


class Checkpoint(Struct, eq=False):
    """A state slot that holds the recurrent state after a prefix of whole pages."""

    key: CheckpointKey
    slot: int
    priority: Priority
    hits: int = 0
    locks: int = 0


class CheckpointCache:
    """Finds checkpoints by key. One without locks is evictable, and one that is dropped returns to `pool`.

    States are large, so a pool may have only a few dozen slots. Under plain LRU, one long prompt's spare checkpoints
    would evict every other chat's. Each priority therefore has an LRU list of its own. The upper two have a quota, and
    overflow into the list below, so that checkpoints which nobody returns to cannot fill the pool for ever.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._by_key: dict[CheckpointKey, Checkpoint] = {}
        self._by_slot: dict[int, Checkpoint] = {}  # also has the locked checkpoints that `clear` left without a key
        self._evictable: list[OrderedDict[Checkpoint, None]] = [OrderedDict() for _ in Priority]
        # The two slots that are left over hold a live state and a spare checkpoint.
        small_pool_quota = max(min(pool.capacity - 2, _SMALL_POOL_LIKELY_SLOTS), _ONE_CHAT_LIKELY_SLOTS)
        self._quotas = {
            Priority.SHARED: max(pool.capacity // 8, 1),
            Priority.LIKELY: max(pool.capacity // 2, small_pool_quota),
        }

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._by_slot.values())

    @property
    def num_evictable(self) -> int:
        return sum(map(len, self._evictable))

    def find(self, key: CheckpointKey) -> Checkpoint | None:
        return self._by_key.get(key)

    def in_slot(self, slot: int) -> Checkpoint:
        return self._by_slot[slot]

    def insert(self, key: CheckpointKey, slot: int, priority: Priority) -> None:
        """Caches the state in `slot`. If the key has a checkpoint already, the slot is freed instead."""
        if checkpoint := self.find(key):
            self._pool.give_back([slot])
            self.touch(checkpoint, max(checkpoint.priority, priority))
        else:
            self._by_key[key] = self._by_slot[slot] = checkpoint = Checkpoint(key, slot, priority)
            self._make_evictable(checkpoint)

    def touch(self, checkpoint: Checkpoint, priority: Priority) -> None:
        """Makes a checkpoint the most recently used one of `priority`."""
        self._evictable[checkpoint.priority].pop(checkpoint, None)
        checkpoint.priority = priority
        if not checkpoint.locks:
            self._make_evictable(checkpoint)

    def evict_first(self, checkpoint: Checkpoint) -> None:
        """Makes a checkpoint the least recently used spare one."""
        self.touch(checkpoint, Priority.SPARE)
        if not checkpoint.locks:
            self._evictable[Priority.SPARE].move_to_end(checkpoint, last=False)

    def lock(self, checkpoint: Checkpoint) -> None:
        self._evictable[checkpoint.priority].pop(checkpoint, None)
        checkpoint.locks += 1

    def unlock(self, checkpoint: Checkpoint) -> None:
        checkpoint.locks -= 1
        if checkpoint.locks:
            return
        if self.find(checkpoint.key) is checkpoint:
            self._make_evictable(checkpoint)
        else:
            self._free(checkpoint)

    def drop(self, checkpoint: Checkpoint) -> None:
        """Frees a checkpoint that has no locks."""
        del self._evictable[checkpoint.priority][checkpoint], self._by_key[checkpoint.key]
        self._free(checkpoint)

    def take_slot(self, priority: Priority) -> int | None:
        """Returns a free slot, evicting a checkpoint of at most `priority` if necessary, or None if there is none."""
        if not self._pool and (victims := next(filter(None, self._evictable[: priority + 1]), None)):
            self.drop(next(iter(victims)))
        return self._pool.take()

    def clear(self) -> None:
        """Forgets every key. A locked checkpoint is freed when its last lock is dropped."""
        for checkpoint in [each for each in self if not each.locks]:
            self.drop(checkpoint)
        self._by_key.clear()

    def _make_evictable(self, checkpoint: Checkpoint) -> None:
        self._evictable[checkpoint.priority][checkpoint] = None
        for priority, quota in self._quotas.items():
            if len(self._evictable[priority]) > quota:
                oldest, _ = self._evictable[priority].popitem(last=False)
                oldest.priority = Priority(priority - 1)
                self._evictable[oldest.priority][oldest] = None

    def _free(self, checkpoint: Checkpoint) -> None:
        del self._by_slot[checkpoint.slot]
        self._pool.give_back([checkpoint.slot])
