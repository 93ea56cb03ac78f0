"""A runner over fake KV pages. Each token comes from what it reads back through the page table."""

from collections import deque

from headrace.core.step import PAGE_TOKENS, PENDING_TOKEN, StepResult, pages_for
from tests.sim.model import BAD_LOGITS, POISON, draw, kv_value, page_weight, score

GARBAGE = 999_999_937


class StepFaultError(Exception):
    pass


class FakeStep:
    """Computes nothing until it is collected, so whatever happens in between can corrupt it."""

    def __init__(self, runner, plan):
        self._runner = runner
        self.version = runner.version
        self.salts = [runner.salt_of(segment) for segment in plan.segments]
        self.segments = [
            (segment, segment.page_tables[0][: pages_for(segment.start + len(segment.tokens))])
            for segment in plan.segments
        ]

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
            runner.run(segment, pages, index, result, self.version, self.salts[index])
        return result


class FakeRunner:
    def __init__(self, pages, max_in_flight=1, version="default"):
        self.max_in_flight = max_in_flight
        self.version = version  # the label that the weights really have
        self.in_flight = deque()
        self.plans = deque(maxlen=1000)
        self.drawn_under = {}  # by sampler and position
        self.during_step = lambda: None
        self.should_fail = lambda: False
        self.salt_of = lambda segment: 0
        self.tokens_per_draw = lambda: 1  # as with speculation, where a step may give none or several
        self.on_launch = lambda: None
        self._kv = [[GARBAGE] * PAGE_TOKENS for _ in range(pages)]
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
            for position in range(segment.start, segment.start + len(segment.tokens)):
                self._kv[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = GARBAGE

    def run(self, segment, pages, index, result, version, salt):
        pending = self._last_drawn.get(segment.row, 1)
        digest = self._read(pages, segment.start)
        scoring, scores = segment.scoring, []
        for offset, token in enumerate(segment.tokens):
            position = segment.start + offset
            value = kv_value(pending if token == PENDING_TOKEN else token, position, digest, salt)
            self._kv[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = value
            digest += page_weight(position) * value
            if scoring and 0 <= offset - scoring.first < len(scoring.targets):
                scores.append(score(digest, scoring.targets[offset - scoring.first]))
        if scoring:
            result.prompt_logprobs[index] = scores
        result.tokens.append([])
        if segment.sampler is None:
            return
        where = (segment.sampler, segment.start + len(segment.tokens))
        if where in self._poisoned:
            result.errors[index] = BAD_LOGITS
            return
        edits = segment.edits
        history = [pending if token == PENDING_TOKEN else token for token in edits.history] if edits else []
        banned, allowed = (edits.banned, edits.allowed) if edits else ((), None)
        for position in range(where[1], where[1] + (1 if edits else self.tokens_per_draw())):
            token = self._last_drawn[segment.row] = draw(digest, segment.sampler, history, banned, allowed)
            result.tokens[index].append(token)
            self.drawn_under[segment.sampler, position] = version
            if segment.logprobs:
                result.logprobs.setdefault(index, []).append(score(digest, token))
            digest += page_weight(position) * kv_value(token, position, digest, salt)

    def _read(self, pages, length):
        return sum(
            page_weight(start) * sum(self._kv[page][: length - start])
            for start, page in zip(range(0, length, PAGE_TOKENS), pages, strict=False)
        )
