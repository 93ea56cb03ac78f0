"""The engine's state as every reader sees it. A new one is published after each change."""

from msgspec import Struct

from headrace.core.cache_group import CacheKind
from headrace.core.list_kind import ListKind, Load


class ListStats(Struct, frozen=True, gc=False):
    requests: int = 0
    tokens: int = 0  # the sum of the requests' lengths, each as it was when the request joined the list
    by_priority: dict[str, int] = {}  # the number of requests with each `GenerateReq.priority_label`


class PoolStats(Struct, frozen=True, gc=False):
    """A KV pool's occupancy in tokens, counted by whole pages. `free + evictable + used == capacity`.

    A pool of recurrent states counts slots instead.
    """

    capacity: int
    free: int
    evictable: int
    used: int
    pinned_sessions: int = 0
    kind: CacheKind = CacheKind.FULL

    @property
    def usage(self) -> float:
        return self.used / self.capacity


class Totals(Struct, gc=False):
    """Counts since launch."""

    received_requests: int = 0
    received_tokens: int = 0
    admitted_prompt_tokens: int = 0  # prompt tokens, counted at each request's first admission
    cached_prompt_tokens: int = 0  # the part of those that the prefix cache held
    prefill_tokens: int = 0  # tokens that prefill computed, including those recomputed after a retraction
    prefill_steps: int = 0
    prefill_seconds: float = 0.0
    generated_tokens: int = 0
    retractions: int = 0
    retracted_input_tokens: int = 0
    retracted_output_tokens: int = 0
    # The next three are the sums of every request's `DraftCounts`.
    verify_steps: int = 0
    proposed_drafts: int = 0
    accepted_drafts: int = 0
    # The next three count the KV transfers, and sum their `TransferStats`.
    transfers: int = 0
    transfer_bytes: int = 0
    transfer_seconds: float = 0.0
    bootstrap_failures: int = 0  # disaggregated requests that failed before the decode worker allocated KV
    transfer_failures: int = 0  # those that failed later, before the KV transfer was complete
    # The prefills that started before their decode worker was ready, and had to give up their KV.
    prefill_retries: int = 0
    hisparse_misses: int = 0  # keys that HiSparse fetched from the host pool, over all layers


class Snapshot(Struct, frozen=True):
    lists: dict[ListKind, ListStats]  # the size of every request list, including the empty ones
    pools: tuple[PoolStats, ...]  # the occupancy of each cache group's pool
    totals: Totals
    max_running_requests: int
    weight_version: str
    paused: bool
    retracted_requests: int  # requests that have run before, and now wait for KV pages
    tokens_per_second: float  # the recent generation rate; 0 when idle
    recent_cache_hit_rate: float  # the prefix cache hit rate of the latest step that admitted a prompt
    step_started_at: float | None  # `time.monotonic()` at the launch of the oldest step in flight
    asleep: bool = False  # whether the engine's memory is released, so that no step can run; implies `paused`

    @property
    def pool(self) -> PoolStats:
        """The primary cache group's pool. Under HiSparse, that is the host pool."""
        return self.pools[0]

    @property
    def kv_usage(self) -> float:
        """The usage of the fullest KV pool."""
        return max(pool.usage for pool in self.pools)

    def pools_of(self, kind: CacheKind) -> list[PoolStats]:
        return [pool for pool in self.pools if pool.kind is kind]

    def requests(self, load: Load) -> int:
        """Returns the number of requests in all the lists of one category, such as `Load.RUNNING`."""
        return sum(stats.requests for kind, stats in self.lists.items() if kind.load is load)

    @property
    def paused_requests(self) -> int:
        """The number of requests that a pause keeps from running."""
        return self.requests(Load.RUNNING) + self.requests(Load.CAPACITY) if self.paused else 0

    def tokens(self, load: Load) -> int:
        """Returns the total length of the requests in all the lists of one category."""
        return sum(stats.tokens for kind, stats in self.lists.items() if kind.load is load)

    def pressure(self, load: Load) -> float:
        """Returns the number of requests in one category of lists, divided by the number of batch slots."""
        return self.requests(load) / self.max_running_requests
