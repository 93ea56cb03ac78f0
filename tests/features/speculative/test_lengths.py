"""The draft lengths that are chosen for a known output on a machine with known step costs."""

import random
from itertools import count
from types import SimpleNamespace

import pytest

from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.messages import GenerateReq
from headrace.core.sampling import Sampler, StopRule, TokenLogprob
from headrace.core.step import DraftRequest, ScheduledRequest, StepPlan, StepResult
from headrace.features.speculative.costs import DraftCostRatio, StepCosts
from headrace.features.speculative.ngram import NgramDrafter
from headrace.features.speculative.speculator import Speculator
from headrace.features.speculative.standalone import ModelDrafter

VOCABULARY = 50_000
LIMITS = Limits(16_384, (PoolSpec(16_384),), 64, 512)


class Machine:
    """Steps take one second up to `knee` tokens, and a proportional time beyond."""

    def __init__(self, knee=8, draft_accuracy=None, draft_share=0.08):
        self.seconds, self.verified_tokens, self.draft_model_tokens = 0.0, [], 0
        self._cost = lambda tokens: max(1, tokens / knee)
        self._accuracy, self._share = draft_accuracy, draft_share
        self._rng, self._allocations = random.Random(0), count()
        drafter = NgramDrafter()
        if draft_accuracy is not None:
            draft_model = SimpleNamespace(launch=self._draft)
            drafter = ModelDrafter(draft_model, LIMITS, VOCABULARY, DraftCostRatio(0.08), lambda: self.seconds)
        self._runner = Speculator(SimpleNamespace(launch=self._serve), drafter, StepCosts(6), lambda: self.seconds)

    def speedup(self, prompt, output, streams=1):
        self._text, started = prompt + output, self.seconds
        spec = GenerateReq(0, "", prompt, Sampler(), StopRule(len(output)))
        live = {next(self._allocations): prompt + output[:1] for _ in range(streams)}
        while live:
            draft_slots = [self._draft_slots(allocation, spec, tokens) for allocation, tokens in live.items()]
            result = self._runner.launch(
                StepPlan([each.scheduled_req for each in draft_slots], "", draft_slots, 512)
            ).result()
            for tokens, sampled in zip(live.values(), result.tokens, strict=True):
                tokens += sampled
            live = {allocation: tokens for allocation, tokens in live.items() if len(tokens) < len(self._text)}
        return (len(output) - 1) * self._cost(streams) / (self.seconds - started)

    def _draft_slots(self, allocation, spec, tokens):
        scheduled_req = ScheduledRequest(0, allocation, len(tokens) - 1, tokens[-1:], (range(1024),), spec.sampler)
        return DraftRequest(scheduled_req, min(15, len(self._text) - len(tokens) - 1), spec, tokens, None, ())

    def _serve(self, plan):
        result = StepResult([])
        for scheduled_req in plan.scheduled_reqs:
            truth = self._text[scheduled_req.start + 1 :]
            misses = (
                index
                for index, draft_token in enumerate(scheduled_req.draft_tokens)
                if draft_token.token != truth[index]
            )
            result.tokens.append(truth[: next(misses, len(scheduled_req.draft_tokens)) + 1])
        self.verified_tokens.append(sum(len(scheduled_req.draft_tokens) for scheduled_req in plan.scheduled_reqs))
        self.seconds += self._cost(len(plan.scheduled_reqs) + self.verified_tokens[-1]) * self._rng.uniform(0.95, 1.05)
        return SimpleNamespace(result=lambda: result)

    def _draft(self, plan):
        result, tokens = StepResult([]), sum(len(scheduled_req.tokens) for scheduled_req in plan.scheduled_reqs)
        for index, scheduled_req in enumerate(plan.scheduled_reqs):
            if scheduled_req.sampler:
                token = self._text[scheduled_req.start + len(scheduled_req.tokens)] ^ (
                    self._rng.random() >= self._accuracy
                )
                result.logprobs[index] = [TokenLogprob(token, -0.5)]
        self.draft_model_tokens += tokens
        self.seconds += self._share * self._cost(tokens)
        return SimpleNamespace(result=lambda: result)


def text(length, seed=0, words=VOCABULARY):
    return random.Random(seed).choices(range(words), k=length)


def test_an_edit_is_copied_from_the_prompt_between_its_changes():
    prompt = text(400)
    edited = [token ^ (index % 40 == 0) for index, token in enumerate(prompt)]
    assert Machine().speedup(prompt, edited) > 4


def test_a_loop_is_drafted_past_the_end_of_the_text():
    machine = Machine()
    machine.speedup(text(10), [1, 2, 3] * 100)
    assert max(machine.verified_tokens) > 6


def test_a_long_prompt_is_searched_from_the_first_step():
    machine, prompt = Machine(), text(10_000)
    assert machine.speedup(prompt, prompt[9000:9200]) > 4
    assert machine.verified_tokens[:2] == [1, 2]


def test_matches_that_lead_nowhere_cost_next_to_nothing():
    assert Machine(knee=1.5).speedup(text(300, words=12), text(600, 1, words=12)) > 0.97


def test_a_batch_that_fills_the_processor_runs_no_draft_token_however_sure():
    machine, prompt = Machine(), text(300)
    machine.speedup(prompt, prompt, streams=16)
    assert sum(machine.verified_tokens) == 0
    assert machine.speedup(prompt, prompt, streams=2) > 2


@pytest.mark.parametrize(("knee", "fewest", "most"), [(3, 1, 4), (32, 6, 15)])
def test_drafts_fit_the_measured_costs(knee, fewest, most):
    machine = Machine(knee, draft_accuracy=0.85, draft_share=0.02)
    machine.speedup(text(20), text(2000, 1))
    assert fewest < sum(machine.verified_tokens[-100:]) / 100 < most


def test_drafting_ends_under_load_and_returns_after_it():
    machine = Machine(draft_accuracy=0.75)
    machine.speedup(text(20), text(50, 1), streams=32)
    assert (machine.draft_model_tokens, sum(machine.verified_tokens)) == (0, 0)
    assert machine.speedup(text(20), text(200, 1)) > 2


@pytest.mark.parametrize(("accuracy", "share"), [(0.0, 0.08), (0.6, 1.0)], ids=["wrong", "slow"])
def test_a_useless_draft_model_costs_next_to_nothing(accuracy, share):
    assert Machine(draft_accuracy=accuracy, draft_share=share).speedup(text(20), text(600, 1)) > 0.95


def test_the_draft_model_reads_a_long_prompt_only_for_a_long_answer_and_only_once():
    machine, prompt = Machine(draft_accuracy=0.8), text(2000)
    machine.speedup(prompt, text(20, 1))
    assert machine.draft_model_tokens == 0
    assert machine.speedup(prompt, text(600, 1)) > 1.5
    machine.draft_model_tokens = 0
    assert machine.speedup(prompt, text(40, 2)) > 1.5
    assert machine.draft_model_tokens < 100
