"""Checks a run. Shares no logic with the scheduler, and keeps its own record of requests and replies."""

from collections import Counter
from functools import partial
from itertools import groupby

from headrace.backends.recurrent import NO_STATE
from headrace.core.cache_group import CacheKind
from headrace.core.kv_events import CacheCleared, PageEvicted, PageStored
from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, ReachedLength, WeightSpan
from headrace.core.step import PAGE_TOKENS, pages_for
from tests.sim.documents import Accounts
from tests.sim.model import ReferenceAnswer
from tests.sim.recurrent import written_slots


class Reply:
    """What one client has received."""

    def __init__(self, spec, role=None):
        self.spec = spec
        self.role = role  # "prefill" or "decode" under disaggregation
        self.tokens, self.logprobs, self.prompt_logprobs = [], [], []
        self.accepted = False
        self.withheld = None
        self.finish_info = None
        self.last = None
        self.was_in = None
        self.arrived_at = self.admitted_at = None
        self.turn_came_at = 0.0  # when the request's turn in its chain came
        self.follows_its_chain = False  # aborted because another link of its chain had ended

    def take(self, output):
        assert self.withheld is None or (output.finish_info and not output.tokens), (
            "output after a withheld final output"
        )
        self.tokens += output.tokens
        self.logprobs += output.logprobs or []
        self.prompt_logprobs += output.prompt_logprobs or []
        self.withheld = self.withheld or output.withheld
        self.finish_info = output.finish_info
        self.last = output


class Checker:
    def __init__(self, scheduler, runner, clock, role=None):
        self.live = {}
        self.snapshot = None
        self.accounts = Accounts(clock)
        self._mirror = None  # the prefix cache as its events describe it, once there are any
        self._scheduler = scheduler
        self._runner = runner
        self._version = runner.version  # the version before the change that is being checked
        self._clock = clock
        self._half = role
        self._limits = scheduler.config.limits
        self._specs = {}  # by allocation serial
        runner.spec_of = lambda scheduled_req: self._specs[scheduled_req.allocation]
        runner.adopts = lambda spec: role == "decode" and spec.bootstrap

    def expect(self, spec):
        self.live[spec.serial] = reply = Reply(spec, self._half if spec.bootstrap else None)
        reply.arrived_at = self._clock()
        self.accounts.enter(reply)
        return reply

    def observe(self, update):
        """Checks one `EngineUpdate`, and returns the replies that it finishes."""
        self.snapshot = update.snapshot
        for serial in update.accepted:
            assert not self.live[serial].accepted, "accepted twice"
            self.live[serial].accepted = True
        self._follow(update.kv_events)
        ended = []
        for output in update.outputs:
            assert output.serial in self.live, f"request {output.serial} was answered after its final output"
            self.live[output.serial].take(output)
            if output.finish_info:
                ended.append(self.live.pop(output.serial))
                self.accounts.leave(ended[-1])
                self._check_answer(ended[-1])
        self._version = self._runner.version
        assert update.snapshot.weight_version == self._version
        self._check_pages(self._check_lists(update.snapshot))
        self.accounts.check()
        return ended

    def check_at_rest(self):
        assert not self.live, f"stuck once the faults stopped: {[(s, r.was_in) for s, r in self.live.items()]}"
        for pool in self.snapshot.pools:
            assert (pool.used, pool.free + pool.evictable) == (0, pool.capacity), f"{pool.kind.value} pages leaked"
        assert len(self._scheduler.kv_cache.free_batch_slots) == self._limits.max_running_requests, "batch slots leaked"
        assert self.snapshot.step_started_at is None

    def _follow(self, kv_events):
        for event in kv_events:
            match event:
                case CacheCleared():
                    self._mirror = {}
                case PageStored(page, parent, tokens):
                    assert page not in self._mirror and (isinstance(parent, tuple) or parent in self._mirror)
                    self._mirror[page] = (parent, tokens)
                case PageEvicted(page):
                    del self._mirror[page]
                    assert page not in [parent for parent, _ in self._mirror.values()], "an inner page was evicted"
        if kv_events:
            tree = self._scheduler.kv_cache.tree
            assert self._mirror.items() <= tree._keys.items()
            assert all(page in self._mirror for page in tree.evictable)

    def _check_lists(self, snapshot):
        listed, allocations = [], []
        lists = self._scheduler.request_lists()
        assert len(lists) == len(snapshot.lists) == len(ListKind)
        for kind, requests in lists.items():
            stats, members = snapshot.lists[kind], list(requests)
            assert stats.requests == len(members), f"the gauge of {kind} is stale"
            labels = [req.params.priority_label for req in members if req.params.priority_label]
            assert stats.by_priority == {label: labels.count(label) for label in labels}
            for req in members:
                assert req.serial in self.live, f"request {req.serial} is still in {kind} after its final output"
                assert (req.allocation is not None) == kind.holds_kv
                self.live[req.serial].was_in = kind
                listed.append(req.serial)
                if req.allocation:
                    if not self._scheduler.in_flight_steps:
                        assert len(req.allocation.pages) <= pages_for(len(req.tokens) + self._limits.block), (
                            "a draft token kept its page"
                        )
                    if self.live[req.serial].admitted_at is None:
                        self.live[req.serial].admitted_at = self._clock()
                    allocations.append(req.allocation)
                    self._specs[req.allocation.serial] = req.params
                    if kind is ListKind.CHUNKED and req.awaits_mask:
                        self._runner.note_prefix_hit(req.allocation.serial, req.computed, req.params)
        assert sorted(listed) == sorted(self.live), "a live request is in no list, or in two"
        return allocations

    def _check_pages(self, allocations):
        kv_cache = self._scheduler.kv_cache
        allocations += kv_cache.awaiting_steps()
        holders = {allocation.serial: allocation for allocation in allocations}
        for step in self._runner.in_flight:
            assert step.tokens <= self._limits.step_tokens
            for scheduled_req, pages in step.scheduled_reqs:
                allocation = holders.get(scheduled_req.allocation)
                assert allocation and self._holds(allocation, scheduled_req, pages), (
                    "a page was freed under a launched step"
                )
        batch_slots = [*kv_cache.free_batch_slots, *(allocation.batch_slot for allocation in allocations)]
        assert len(batch_slots) == len(set(batch_slots)) == self._limits.max_running_requests, (
            "batch slots do not add up"
        )

        for group, spec in enumerate(self._limits.pools):
            check = {
                CacheKind.SLIDING_WINDOW: self._check_window_pages,
                CacheKind.HOST_OFFLOADED: self._check_device_pages,
                CacheKind.RECURRENT: self._check_state_slots,
            }.get(spec.kind, self._check_tree_pages)
            check(group, holders)
        if (window := self._runner.answer_window) and not self._scheduler.in_flight_steps:
            for req in self._scheduler.lists.running():
                kept = (len(req.allocation.pages) - pages_for(req.prompt_length)) * PAGE_TOKENS
                assert kept < window + 2 * PAGE_TOKENS, "an answer holds more than its window"

    def _holds(self, allocation, scheduled_req, pages):
        if not self._runner.answer_window:
            return allocation.pages[: len(pages)] == pages
        seen = {at // PAGE_TOKENS for at in self._runner.seen_before(scheduled_req, scheduled_req.start)}
        used = [pages[index] for index in seen.union(range(scheduled_req.start // PAGE_TOKENS, len(pages)))]
        return len(set(used).intersection(allocation.pages)) == len(used)

    def _check_tree_pages(self, group, holders):
        kv_cache, stats = self._scheduler.kv_cache, self.snapshot.pools[group]
        shared, private = set(), []
        for allocation in (*holders.values(), *kv_cache.pins()):
            held = allocation.groups[group]
            shared.update(held.pages[: held.shared])
            private += held.pages[held.shared :]
        free, evictable = list(kv_cache.groups[group].pool), kv_cache.groups[group].tree.evictable
        pages, every = sorted([*free, *evictable, *shared, *private]), self._every_page(group)
        assert pages == every, f"pages do not add up: {_miscounted(pages, every)}"
        counted = [len(free), len(evictable), len(shared) + len(private)]
        assert [stats.free, stats.evictable, stats.used] == [count * PAGE_TOKENS for count in counted]

    def _every_page(self, group):
        return list(range(self._limits.pools[group].tokens // PAGE_TOKENS))

    def _check_device_pages(self, group, holders):
        for step in self._runner.in_flight:
            for (scheduled_req, _), tables in zip(step.scheduled_reqs, step.page_tables, strict=True):
                assert holders[scheduled_req.allocation].page_tables[group] == tables[group], (
                    "a device page was freed under a launched step"
                )
        free, stats = list(self._scheduler.kv_cache.groups[group].pool), self.snapshot.pools[group]
        held = [page for allocation in holders.values() for page in allocation.page_tables[group]]
        assert sorted(free + held) == list(range(stats.capacity // PAGE_TOKENS)), "device pages do not add up"
        assert (stats.free, stats.used) == (len(free) * PAGE_TOKENS, len(held) * PAGE_TOKENS)

    def _check_state_slots(self, group, holders):
        kv_cache, stats = self._scheduler.kv_cache, self.snapshot.pools[group]
        states = [allocation.groups[group] for allocation in (*holders.values(), *kv_cache.pins())]
        private = [slot for each in states for slot in (*each.table, *(write.slot for write in each.pending.values()))]
        locked = {each.locked.slot for each in states if each.locked}
        for step in self._runner.in_flight:
            assert set(private).issuperset(written_slots(step.state_inputs)), "a launched step writes a shared state"
            read = set(step.state_inputs.source_slots.tolist()) - {NO_STATE}
            assert locked.union(private).issuperset(read), "a state was unlocked under a launched step"
        free, cached = list(kv_cache.groups[group].pool), [each.slot for each in kv_cache.groups[group].checkpoints]
        assert sorted(free + cached + private) == list(range(stats.capacity)), "state slots do not add up"
        assert (stats.free, stats.used) == (len(free), len(private) + len(locked))

    def _check_window_pages(self, group, holders):
        kv_cache, window, stats = self._scheduler.kv_cache, self._limits.pools[group].window, self.snapshot.pools[group]
        for step in self._runner.in_flight:
            for (scheduled_req, pages), tables in zip(step.scheduled_reqs, step.page_tables, strict=True):
                first, allocation = (
                    max(scheduled_req.start - window + 1, 0) // PAGE_TOKENS,
                    holders[scheduled_req.allocation].groups[group],
                )
                is_held = (
                    allocation.first <= first
                    and allocation.table[first : len(pages)] == tables[group][first : len(pages)]
                )
                assert is_held, "a window page was freed under a launched step"
        for req in self._scheduler.lists.running():
            kept = req.computed - req.allocation.groups[group].first * PAGE_TOKENS
            assert kept < window + 2 * PAGE_TOKENS, "a page that no step can read is still held"
        held = {page for allocation in (*holders.values(), *kv_cache.pins()) for page in allocation.groups[group].held}
        free, evictable = list(kv_cache.groups[group].pool), kv_cache.groups[group].cached.evictable
        every = self._every_page(group)
        assert sorted([*free, *evictable, *held]) == every, "window pages do not add up"
        assert [stats.free, stats.evictable, stats.used] == [
            len(each) * PAGE_TOKENS for each in (free, evictable, held)
        ]

    def _check_answer(self, reply):
        spec, reason = reply.spec, reply.finish_info.reason
        expected = self._reference(spec)
        if reply.role == "prefill":
            expected.tokens, expected.reason = expected.tokens[:1], ReachedLength(0)
        elif reply.role == "decode":
            expected.prompt_logprobs = []
        count = len(reply.tokens)
        cut_short = isinstance(reason, Aborted) and (reason != expected.reason or reply.follows_its_chain)
        assert reply.tokens == (expected.tokens[:count] if cut_short else expected.tokens), (
            f"{spec.rid} got wrong tokens"
        )
        assert cut_short or reason == expected.reason
        assert reply.accepted or isinstance(reason, Aborted)
        if not isinstance(reason, Aborted):
            assert (reply.withheld is not None) == spec.withhold
        if spec.logprobs:
            assert reply.logprobs == expected.logprobs[:count]
            scored = len(reply.prompt_logprobs) if isinstance(reason, Aborted) and not count else None
            assert reply.prompt_logprobs == expected.prompt_logprobs[:scored]
        assert reply.last.cached_tokens + reply.finish_info.recomputed_tokens < len(spec.prompt)
        if drafts := reply.finish_info.drafts:
            prefills = 1 + reply.last.num_retractions
            assert drafts.accepted <= drafts.proposed and drafts.accepted < count
            assert count <= prefills + drafts.steps + drafts.accepted
        self._check_spans(reply)

    def _reference(self, spec):
        return ReferenceAnswer(spec, partial(self._weights_before, spec), self._runner.answer_window)

    def _weights_before(self, spec, position):
        """Returns the weights that computed each token before `position`. Past an abort, any weights will do."""
        origin = self._runner.origins.get((spec.serial, position))
        return origin.context.weights[:position] if origin else [0] * position

    def _check_spans(self, reply):
        spec, finish_info, count = reply.spec, reply.finish_info, len(reply.tokens)
        origins = [self._runner.origins.get((spec.serial, len(spec.prompt) + index)) for index in range(count or 1)]
        spans = _spans(origin.version for origin in origins[:count]) or [WeightSpan(self._version, 0, 0)]
        # A memory release that was queued behind a weight update finishes the requests whose KV has been sent. An empty
        # output then has the update's version, though both changes arrive in one `EngineUpdate`.
        is_released = finish_info.transferred and self._scheduler.asleep
        if not count and is_released and reply.last.weight_version == self._runner.version:
            spans = [WeightSpan(self._runner.version, 0, 0)]
        assert finish_info.weight_spans == spans, f"{spec.rid} got wrong spans"
        assert reply.last.weight_version == spans[-1].version
        was_computed = count or reply.withheld or not isinstance(finish_info.reason, Aborted)
        is_due = was_computed and self._scheduler.config.prefill_spans
        expected = _spans(origins[-1].context.prompt_versions) if is_due else None
        assert finish_info.prefill_spans == expected, f"{spec.rid} got wrong prefill spans"


def _spans(versions):
    spans, start = [], 0
    for version, run in groupby(versions):
        spans.append(WeightSpan(version, start, start := start + len(list(run))))
    return spans


def _miscounted(pages, expected):
    counts = Counter(pages)
    return {page: counts[page] for page in expected if counts[page] != 1}
