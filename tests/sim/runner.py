"""A runner over fake KV pages. Each token comes from what it reads back through the page table."""

from collections import defaultdict, deque
from typing import NamedTuple

from headrace.core.messages import GenerateReq
from headrace.core.sampling import Sampler, StopRule
from headrace.core.step import PAGE_TOKENS, PENDING_TOKEN, Guess, StepResult, pages_for
from tests.sim.model import BAD_LOGITS, POISON, draw, kv_value, page_weight, salt_of, score

GARBAGE = 999_999_937
_ANYONE = GenerateReq(-1, "", [], Sampler(), StopRule(1))  # where no checker says whose a segment is


class StepFaultError(Exception):
    pass


def _inputs(segment):
    return segment.tokens + [guess.token for guess in segment.guesses]


class Context:
    """What one lease has really read."""

    def __init__(self):
        self.weights = []  # for each position; a prefix hit must be of the weights that run the first step
        self.prompt_versions = None  # for each prompt token
        self.has_drawn = False


class Origin(NamedTuple):
    """Where the logits for one position of one request came from."""

    version: str
    context: Context


class FakeStep:
    """Computes nothing until it is collected, so whatever happens in between can corrupt it."""

    def __init__(self, runner, plan):
        self._runner = runner
        self.version = runner.version
        self.tokens = sum(len(_inputs(segment)) for segment in plan.segments)
        self.specs = [runner.spec_of(segment) for segment in plan.segments]
        self.segments = [
            (segment, segment.page_tables[0][: pages_for(segment.start + len(_inputs(segment)))])
            for segment in plan.segments
        ]
        self.window_tables = [list(segment.page_tables[-1]) for segment in plan.segments]

    def result(self):
        runner = self._runner
        assert runner.in_flight[0] is self, "steps are collected out of order"
        runner.during_step()
        runner.in_flight.popleft()
        if runner.should_fail():
            runner.scribble(self.segments)
            raise StepFaultError("planted")
        result = StepResult([])
        for index, (segment, pages) in enumerate(self.segments):
            runner.window_table = self.window_tables[index]
            runner.run(segment, pages, index, result, self.version, self.specs[index])
        return result


class FakeRunner:
    def __init__(self, limits, max_in_flight=1, version="default"):
        pages = limits.max_total_tokens // PAGE_TOKENS
        self.window, self.answer_window = limits.window, limits.answer_window
        self.window_table = None  # of the segment that is running
        self.max_in_flight = max_in_flight
        self.version = version  # the label that the weights really have
        self.weights = 0
        self.in_flight = deque()
        self.plans = deque(maxlen=1000)
        self.origins = {}  # by serial and position
        self.during_step = lambda: None
        self.should_fail = lambda: False
        self.spec_of = lambda segment: _ANYONE
        self.gives_no_token = lambda: False  # a step may leave a decoder where it was
        self.on_launch = lambda: None
        self.adopts = lambda spec: False  # whether its KV may be of another worker's weights
        self._kv = [[GARBAGE] * PAGE_TOKENS for _ in range(pages)]
        self._window_kv = [[GARBAGE] * PAGE_TOKENS for _ in range(limits.max_window_tokens // PAGE_TOKENS)]
        self._versions = [[None] * PAGE_TOKENS for _ in range(pages)]
        self._writers = [[0] * PAGE_TOKENS for _ in range(pages)]  # the weights that computed each slot
        self._contexts = defaultdict(Context)  # by lease
        self._last_drawn = {}  # by row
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
            self.scribble(step.segments)
            raise StepFaultError("planted")
        self.in_flight.append(step)
        return step

    def scribble(self, segments):
        for segment, pages in segments:
            for position in range(segment.start, segment.start + len(_inputs(segment))):
                self._kv[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = GARBAGE

    def lose_kv(self):
        self._kv = [[GARBAGE] * PAGE_TOKENS for _ in self._kv]
        self._window_kv = [[GARBAGE] * PAGE_TOKENS for _ in self._window_kv]

    def read_page(self, group, page, tokens=PAGE_TOKENS):
        """Its values, and for the first group who wrote them."""
        return [pool[page][:tokens] for pool in self._pools(group)]

    def write_page(self, group, page, data):
        for pool, slots in zip(self._pools(group), data, strict=False):
            pool[page] = slots + [GARBAGE] * (PAGE_TOKENS - len(slots))

    def _pools(self, group):
        return [self._window_kv] if group else [self._kv, self._writers, self._versions]

    def run(self, segment, pages, index, result, version, spec):
        pending = self._last_drawn.get(segment.row, 1)
        context, end = self._contexts[segment.lease], segment.start + len(segment.tokens)
        if not context.weights and self.adopts(spec):
            context.weights = [writer for page in pages for writer in self._writers[page]]
        del context.weights[segment.start :]
        context.weights += [self.weights] * (end + len(segment.guesses) - len(context.weights))
        digests = self._write(segment, pages, pending, version, salt_of(spec))
        if context.prompt_versions is None and end >= len(spec.prompt):
            context.prompt_versions = [label for page in pages for label in self._versions[page]][: len(spec.prompt)]

        def logits(offset):
            self.origins[spec.serial, segment.start + offset + 1] = Origin(version, context)
            return digests[offset]

        if scoring := segment.scoring:
            targets = enumerate(scoring.targets, scoring.first)
            result.prompt_logprobs[index] = [score(logits(offset), target) for offset, target in targets]
        result.tokens.append([])
        if not spec.stop.max_new_tokens and end == len(spec.prompt):
            logits(len(digests) - 1)
        if segment.sampler is None or (context.has_drawn and self.gives_no_token()):
            return
        if (segment.sampler, end) in self._poisoned:
            result.errors[index] = BAD_LOGITS
            return
        context.has_drawn = True
        for offset, guess in enumerate([Guess(None, segment.edits), *segment.guesses], len(segment.tokens) - 1):
            if result.tokens[index] and result.tokens[index][-1] != guess.token:
                break
            edits, digest = guess.edits, logits(offset)
            history = [pending if token == PENDING_TOKEN else token for token in edits.history] if edits else []
            banned, allowed = (edits.banned, edits.allowed) if edits else ((), None)
            token = self._last_drawn[segment.row] = draw(digest, segment.sampler, history, banned, allowed)
            result.tokens[index].append(token)
            if segment.logprobs:
                result.logprobs.setdefault(index, []).append(score(digest, token))

    def _write(self, segment, pages, pending, version, salt):
        """Returns the digest after each token."""
        digest, digests = self._read(pages, segment.start), []
        for position, token in enumerate(_inputs(segment), segment.start):
            if self.answer_window:
                seen = self.seen_before(segment, position)
                digest = sum(page_weight(at) * self._kv[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in seen)
            known = pending if token == PENDING_TOKEN else token
            value = kv_value(known, position, digest, self.weights, segment.adapter, salt)
            page, slot = pages[position // PAGE_TOKENS], position % PAGE_TOKENS
            self._kv[page][slot], self._versions[page][slot], self._writers[page][slot] = value, version, self.weights
            digest += page_weight(position) * value
            digests.append(digest)
        if self.window and not self._window_agrees(pages, segment.start, segment.start + len(digests)):
            return [digest + 1 for digest in digests]
        return digests

    def seen_before(self, segment, position):
        prompt = min(segment.answer_start, position)
        return [*range(prompt), *range(max(prompt, position + 1 - self.answer_window), position)]

    def _window_agrees(self, pages, start, end):
        """Window layers store what the others do, so a stale page shows as a difference."""
        for position in range(start, end):
            index, slot = divmod(position, PAGE_TOKENS)
            self._window_kv[self.window_table[index]][slot] = self._kv[pages[index]][slot]
        first = max(start - self.window + 1, 0)
        indexes = range(first // PAGE_TOKENS, pages_for(end))
        seen = [value for index in indexes for value in self._window_kv[self.window_table[index]]]
        due = [value for index in indexes for value in self._kv[pages[index]]]
        span = slice(first % PAGE_TOKENS, end - indexes.start * PAGE_TOKENS)
        return seen[span] == due[span]

    def _read(self, pages, length):
        return sum(
            page_weight(start) * sum(self._kv[page][: length - start])
            for start, page in zip(range(0, length, PAGE_TOKENS), pages, strict=False)
        )
