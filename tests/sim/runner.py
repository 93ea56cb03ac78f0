"""A runner over fake KV pages. Each token comes from what it reads back through the page table."""

from collections import defaultdict, deque
from typing import NamedTuple

from headrace.core.cache_group import CacheKind
from headrace.core.messages import GenerateReq
from headrace.core.sampling import Sampler, StopRule
from headrace.core.step import PAGE_TOKENS, PENDING_TOKEN, DraftToken, StepResult, pages_for
from tests.sim.model import BAD_LOGITS, POISON, kv_value, page_weight, salt_of, sample_token, score
from tests.sim.recurrent import FakeStates, written_slots

GARBAGE = 999_999_937
_DEFAULT_SPEC = GenerateReq(-1, "", [], Sampler(), StopRule(1))  # used when no checker sets `spec_of`


class StepFaultError(Exception):
    pass


def _inputs(scheduled_req):
    return scheduled_req.tokens + [draft_token.token for draft_token in scheduled_req.draft_tokens]


class Context:
    """What the steps of one KV allocation have actually read."""

    def __init__(self):
        self.weights = []  # for each position; a prefix hit must be of the weights that run the first step
        self.prompt_versions = None  # for each prompt token
        self.has_sampled = False


class Origin(NamedTuple):
    """Where the logits for one position of one request came from."""

    version: str
    context: Context


class FakeStep:
    """Computes nothing until its result is collected, so a bug that frees its pages early corrupts it."""

    def __init__(self, runner, plan):
        self._runner = runner
        self.version = runner.version
        self.tokens = sum(len(_inputs(scheduled_req)) for scheduled_req in plan.scheduled_reqs)
        self.specs = [runner.spec_of(scheduled_req) for scheduled_req in plan.scheduled_reqs]
        self.scheduled_reqs = [
            (
                scheduled_req,
                scheduled_req.page_tables[0][: pages_for(scheduled_req.start + len(_inputs(scheduled_req)))],
            )
            for scheduled_req in plan.scheduled_reqs
        ]
        self.page_tables = [list(map(list, scheduled_req.page_tables)) for scheduled_req in plan.scheduled_reqs]
        self.state_inputs = runner.states and runner.states.inputs(plan.scheduled_reqs)
        self.failed_launches = []  # the steps after this one

    def result(self):
        runner = self._runner
        assert runner.in_flight[0] is self, "steps are collected out of order"
        runner.during_step()
        runner.in_flight.popleft()
        if runner.should_fail():
            runner.scribble(self.scheduled_reqs)
            runner.scribble_states(self)
            raise StepFaultError("planted")
        result, runner.state_inputs = StepResult([]), self.state_inputs
        for index, (scheduled_req, pages) in enumerate(self.scheduled_reqs):
            runner.page_tables = self.page_tables[index]
            runner.run(scheduled_req, pages, index, result, self.version, self.specs[index])
        for step in self.failed_launches:
            runner.scribble_states(step)
        return result


class FakeRunner:
    def __init__(self, limits, max_in_flight=1, version="default"):
        pages = limits.max_total_tokens // PAGE_TOKENS
        self.answer_window = limits.pools[0].window
        # The groups after the primary one, by index. The values are their sliding windows, or 0 for none.
        self._windows = {
            group: pool.window
            for group, pool in enumerate(limits.pools)
            if group and pool.kind not in (CacheKind.HOST_OFFLOADED, CacheKind.RECURRENT)
        }
        recurrent = limits.recurrent_group
        self.states = recurrent and FakeStates(recurrent, limits.pools[recurrent])
        self.state_inputs = None  # of the step that is running
        self.page_tables = None  # of the scheduled request that is running
        self.max_in_flight = max_in_flight
        self.version = version  # the label that the weights really have
        self.weights = 0
        self.in_flight = deque()
        self.plans = deque(maxlen=1000)
        self.origins = {}  # by serial and position
        self.during_step = lambda: None
        self.should_fail = lambda: False
        self.spec_of = lambda scheduled_req: _DEFAULT_SPEC
        self.gives_no_token = lambda: False  # whether a step gives a decoding request no token
        self.on_launch = lambda: None
        self.adopts = lambda spec: False  # whether the request's KV may come from another worker's weights
        self._kv = [[GARBAGE] * PAGE_TOKENS for _ in range(pages)]
        self._group_kv = {
            group: [[GARBAGE] * PAGE_TOKENS for _ in range(pages_for(limits.pools[group].tokens))]
            for group in self._windows
        }
        if self.states:
            self._group_kv[recurrent] = [[GARBAGE] * PAGE_TOKENS for _ in range(limits.pools[recurrent].state_slots)]
        self._versions = [[None] * PAGE_TOKENS for _ in range(pages)]
        self._writers = [[0] * PAGE_TOKENS for _ in range(pages)]  # the weights that computed each slot
        self._contexts = defaultdict(Context)  # by allocation serial
        self._last_sampled = {}  # by batch slot
        self._poisoned = set()

    def poison(self, spec):
        if spec.prompt[-1] == POISON:
            self._poisoned.add((spec.sampler, len(spec.prompt)))

    def launch(self, plan):
        assert len(self.in_flight) < self.max_in_flight
        self.on_launch()
        self.plans.append(plan)
        step = FakeStep(self, plan)
        if self.should_fail():
            self.scribble(step.scheduled_reqs)
            # A device runs its work in order, so the steps in flight still read the states as they were.
            if self.in_flight:
                self.in_flight[-1].failed_launches.append(step)
            else:
                self.scribble_states(step)
            raise StepFaultError("planted")
        self.in_flight.append(step)
        return step

    def scribble_states(self, step):
        for slot in written_slots(step.state_inputs) if self.states else ():
            self._group_kv[self.states.group][slot][0] = GARBAGE

    def scribble(self, scheduled_reqs):
        for scheduled_req, pages in scheduled_reqs:
            for position in range(scheduled_req.start, scheduled_req.start + len(_inputs(scheduled_req))):
                self._kv[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = GARBAGE

    def lose_kv(self):
        self._kv = [[GARBAGE] * PAGE_TOKENS for _ in self._kv]
        self._group_kv = {group: [[GARBAGE] * PAGE_TOKENS for _ in kv] for group, kv in self._group_kv.items()}

    def read_page(self, group, page, tokens=PAGE_TOKENS):
        """Returns a page's KV values and, for the first group, the weights and version that wrote them."""
        return [pool[page][:tokens] for pool in self._pools(group)]

    def write_page(self, group, page, data):
        for pool, slots in zip(self._pools(group), data, strict=False):
            pool[page] = slots + [GARBAGE] * (PAGE_TOKENS - len(slots))

    def _pools(self, group):
        return [self._group_kv[group]] if group else [self._kv, self._writers, self._versions]

    def note_prefix_hit(self, allocation, tokens, spec):
        """Credits a prefix hit to the present weights, for a request whose first chunk may come after an update."""
        context = self._contexts[allocation]
        if not (context.weights or self.adopts(spec)):
            context.weights = [self.weights] * tokens

    def run(self, scheduled_req, pages, index, result, version, spec):
        pending = self._last_sampled.get(scheduled_req.batch_slot, 1)
        context, end = self._contexts[scheduled_req.allocation], scheduled_req.start + len(scheduled_req.tokens)
        if not context.weights and self.adopts(spec):
            context.weights = [writer for page in pages for writer in self._writers[page]]
        del context.weights[scheduled_req.start :]
        context.weights += [self.weights] * (end + len(scheduled_req.draft_tokens) - len(context.weights))
        digests = self._write(scheduled_req, pages, pending, version, salt_of(spec))
        if self.states and not self._state_agrees(scheduled_req, pages, index):
            digests = [digest + 1 for digest in digests]
        if context.prompt_versions is None and end >= len(spec.prompt):
            context.prompt_versions = [label for page in pages for label in self._versions[page]][: len(spec.prompt)]

        def logits(offset):
            self.origins[spec.serial, scheduled_req.start + offset + 1] = Origin(version, context)
            return digests[offset]

        if scoring := scheduled_req.prompt_logprobs:
            targets = enumerate(scoring.targets, scoring.first)
            result.prompt_logprobs[index] = [score(logits(offset), target) for offset, target in targets]
        result.tokens.append([])
        if not spec.stop.max_new_tokens and end == len(spec.prompt):
            logits(len(digests) - 1)
        if scheduled_req.sampler is None or (context.has_sampled and self.gives_no_token()):
            return
        if (scheduled_req.sampler, end) in self._poisoned:
            result.errors[index] = BAD_LOGITS
            return
        context.has_sampled = True
        for offset, draft_token in enumerate(
            [DraftToken(None, scheduled_req.edits), *scheduled_req.draft_tokens], len(scheduled_req.tokens) - 1
        ):
            if result.tokens[index] and result.tokens[index][-1] != draft_token.token:
                break
            edits, digest = draft_token.edits, logits(offset)
            history = [pending if token == PENDING_TOKEN else token for token in edits.history] if edits else []
            banned, allowed = (edits.banned, edits.allowed) if edits else ((), None)
            token = self._last_sampled[scheduled_req.batch_slot] = sample_token(
                digest, scheduled_req.sampler, history, banned, allowed
            )
            result.tokens[index].append(token)
            if scheduled_req.logprobs:
                result.logprobs.setdefault(index, []).append(score(digest, token))

    def _write(self, scheduled_req, pages, pending, version, salt):
        """Returns the digest after each token."""
        digest, digests = self._read(pages, scheduled_req.start), []
        for position, token in enumerate(_inputs(scheduled_req), scheduled_req.start):
            if self.answer_window:
                seen = self.seen_before(scheduled_req, position)
                digest = sum(page_weight(at) * self._kv[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in seen)
            known = pending if token == PENDING_TOKEN else token
            value = kv_value(known, position, digest, self.weights, scheduled_req.adapter, salt)
            page, slot = pages[position // PAGE_TOKENS], position % PAGE_TOKENS
            self._kv[page][slot], self._versions[page][slot], self._writers[page][slot] = value, version, self.weights
            digest += page_weight(position) * value
            digests.append(digest)
        end = scheduled_req.start + len(digests)
        agreements = [self._group_agrees(group, pages, scheduled_req.start, end) for group in self._windows]
        if not all(agreements):
            return [digest + 1 for digest in digests]
        return digests

    def seen_before(self, scheduled_req, position):
        prompt = min(scheduled_req.answer_start, position)
        return [*range(prompt), *range(max(prompt, position + 1 - self.answer_window), position)]

    def _group_agrees(self, group, pages, start, end):
        """Every group stores the same values as the primary one, so a stale page shows as a difference."""
        kv, table, window = self._group_kv[group], self.page_tables[group], self._windows[group] or end
        for position in range(start, end):
            index, slot = divmod(position, PAGE_TOKENS)
            kv[table[index]][slot] = self._kv[pages[index]][slot]
        first = max(start - window + 1, 0)
        indexes = range(first // PAGE_TOKENS, pages_for(end))
        seen = [value for index in indexes for value in kv[table[index]]]
        due = [value for index in indexes for value in self._kv[pages[index]]]
        span = slice(first % PAGE_TOKENS, end - indexes.start * PAGE_TOKENS)
        return seen[span] == due[span]

    def _state_agrees(self, scheduled_req, pages, index):
        """Advances the recurrent state. Returns whether it stood for exactly the KV before the step's tokens."""
        positions = range(scheduled_req.start, scheduled_req.start + len(_inputs(scheduled_req)))
        terms = [page_weight(at) * self._kv[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in positions]
        rows = self._group_kv[self.states.group]
        state = self.states.advance(rows, self.state_inputs, index, scheduled_req.batch_slot, terms)
        return state == self._read(pages, scheduled_req.start)

    def _read(self, pages, length):
        return sum(
            page_weight(start) * sum(self._kv[page][: length - start])
            for start, page in zip(range(0, length, PAGE_TOKENS), pages, strict=False)
        )
