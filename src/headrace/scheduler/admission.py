"""Admission and preemption: which requests get a batch slot and KV pages, and which give them up.

A retraction is what vLLM calls preemption by recomputation: the request loses its KV and returns to the queue. It
happens when decoding runs out of pages. "Preemption" here is a retraction that makes room for a waiting request,
which either has a higher priority or is owed a batch slot under the rules of `fairness.py`.
"""

from bisect import bisect_left

from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS
from headrace.kv_cache.manager import KvCacheManager, PrefixHit
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.fairness import BatchShares, spare_requests
from headrace.scheduler.lists import Lists
from headrace.scheduler.outbox import Clock
from headrace.scheduler.plugin_set import PluginSet
from headrace.scheduler.policies import LongestPrefixFirst, preemption_key, retraction_key
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.stats import SchedulerStats


class Admission:
    """Chooses the next request to admit, and the running requests to retract when there is no room.

    Admission is optimistic. A request needs pages only for its known tokens, and the running requests keep a little
    room to grow. Nothing is reserved for `max_new_tokens`. If the answers outgrow the KV cache, some requests are
    retracted.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        lists: Lists,
        kv_cache: KvCacheManager,
        stats: SchedulerStats,
        plugins: PluginSet,
        clock: Clock,
    ) -> None:
        self._preemption_threshold = config.preemption_threshold
        self._lists = lists
        self._kv_cache = kv_cache
        self._stats = stats
        self._plugins = plugins
        self._clock = clock
        self.current_round = 0  # the latest fairness round that a request has been admitted from
        self._lpm = LongestPrefixFirst(kv_cache) if config.policy == "lpm" else None
        # These two record what `_state()` returned when admission, or the search for preemption victims, last failed.
        # Trying again is useless until a queue changes or KV is released, so the decode steps in between skip the
        # attempt.
        self._refused_in: tuple[int, int] | None = None
        self._no_victims_in: tuple[int, int] | None = None
        self._refused_serial = -1  # the serial of the last request that did not fit
        # The lists whose changes `_state()` counts. Besides the queues, these are the lists whose requests cannot be
        # retracted, because a request that leaves one of them may become a preemption victim.
        self._watched = [*lists.queues, *lists.unretractable]

    @property
    def short_of_pages(self) -> bool:
        """Whether a request is still waiting that had a free batch slot, but was refused for lack of KV pages."""
        return any(queue.get(self._refused_serial) for queue in self._lists.queues)

    def head_fits(self) -> bool:
        head = self._next_in_line()
        return self._kv_cache.fits(head, self._kv_cache.match_prefix(head), self._lists.holders())

    def is_delayed(self, req: Request, hit: PrefixHit) -> bool:
        """Returns whether `req` should wait for a longer hit, because its prefix is being restored or checkpointed."""
        return self._kv_cache.awaits_checkpoint(req, hit) or any(
            connector.delays_admission(req, hit.num_pages) for connector in self._plugins.kv_connectors
        )

    def admit_next(self) -> Request | None:
        """Moves the next request to the chunked prefill list, and returns it. Returns None if none can be admitted.

        If the head of the queue does not fit, the requests behind it wait too. The one exception is a request that the
        `lpm` policy prefers to the head, for its longer prefix cache hit.
        """
        waiting, kv_cache = self._lists.next_queue(), self._kv_cache
        if not waiting or not kv_cache.free_batch_slots or self._refused_in == self._state():
            return None
        head = preferred = self._next_in_line()
        if self._lpm and head.serial == waiting.first_key.serial:
            preferred = self._lpm.choose(waiting.first_to_last())
        for req in dict.fromkeys([preferred, head]):  # The two are often the same request, which is then tried once.
            hit = kv_cache.match_prefix(req)
            if self.is_delayed(req, hit):
                return None
            if kv_cache.fits(req, hit, self._lists.holders()):
                if self._lpm:
                    self._lpm.admitted(was_head=req is head)
                return self._admit(req, hit)
        self._refused_in, self._refused_serial = self._state(), head.serial
        return None

    def preemption_victims(self) -> list[Request]:
        """Returns the fewest running requests to preempt so that the head of the queue fits, or [] if none would do."""
        if not any(self._lists.queues) or self._no_victims_in == self._state():
            return []
        head = self._next_in_line()
        if candidates := self._preemptible_by(head):
            hit, holders = self._kv_cache.match_prefix(head), self._lists.holders()

            def fits_without(count: int) -> bool:
                leaving = {req.serial for req in candidates[:count]}
                staying = [req for req in holders if req.serial not in leaving]
                return self._kv_cache.fits(head, hit, staying, without=candidates[:count])

            if fits_without(len(candidates)):
                # A binary search finds the shortest prefix of the candidates that frees enough.
                return candidates[: bisect_left(range(len(candidates)), True, key=fits_without)]
        self._no_victims_in = self._state()
        return []

    def retraction_victim(self) -> Request:
        return min(self._lists.retractable(), key=retraction_key)

    def retract(self, req: Request) -> None:
        """Frees a request's batch slot and KV pages, and requeues it with its output so far.

        Its KV stays in the prefix cache until evicted, so resuming may cost little.
        """
        queue: RequestList = self._lists.waiting
        for connector in self._plugins.kv_connectors:
            queue = connector.retraction_queue(req, queue)
        for observer in self._plugins.request_observers:
            observer.on_retract(req)
        self._kv_cache.release(req)
        req.num_retractions += 1
        self._stats.retracted(req)
        move([req], self._lists.of(req), queue)

    def _next_in_line(self) -> Request:
        """Returns the head of the queue, unless `fairness.py` lets a request of another API call overtake it."""
        waiting = self._lists.next_queue()
        head = next(waiting.first_to_last())
        if head.params.parents and waiting.count_named(head.call) < len(waiting):
            return BatchShares(self._lists.holders(), waiting).overtaker_of(head) or head
        return head

    def _preemptible_by(self, head: Request) -> list[Request]:
        """Returns the running requests that `head` may preempt, in the order in which they would go."""
        running = self._lists.retractable()
        outranked: list[Request] = []
        if self._preemption_threshold is not None:
            cutoff = head.params.priority - self._preemption_threshold
            outranked = sorted((req for req in running if req.params.priority < cutoff), key=preemption_key)
        calls, spare = BatchShares(self._lists.holders(), self._lists.next_queue()).owed_to(head)
        if not spare:
            return outranked
        same_priority = (req for req in running if req.params.priority == head.params.priority)
        return outranked + spare_requests(same_priority, calls, spare)

    def _admit(self, req: Request, hit: PrefixHit) -> Request:
        move([req], self._lists.of(req), self._lists.chunked)
        self._kv_cache.admit(req, hit)
        if req.admitted_at is None:
            self.current_round = max(self.current_round, req.fairness_turn.round)
            req.unshare_tokens()
            req.admitted_at = self._clock()
            req.cached_tokens, req.matched_tokens = req.computed, hit.matched_pages * PAGE_TOKENS
            self._stats.first_admitted(req)
        return req

    def _state(self) -> tuple[int, int]:
        """Returns two counters, one of which rises whenever a request that did not fit might fit now."""
        return sum([requests.changes for requests in self._watched]), self._kv_cache.releases
