"""The real speculator and drafters, over a draft model that is the fake model with mistakes and failures."""

from msgspec import structs

from headrace.features.speculative.costs import DraftCostRatio, StepCosts
from headrace.features.speculative.ngram import NgramDrafter
from headrace.features.speculative.speculator import Speculator
from headrace.features.speculative.standalone import ModelDrafter
from tests.sim.model import VOCAB
from tests.sim.runner import FakeRunner


class FakeDraftModel(FakeRunner):
    """Agrees with the target model, unless `mistake` returns another token or its KV is from other weights."""

    def __init__(self, served, limits, mistake=lambda: None):
        pools = tuple(structs.replace(pool, tokens=limits.max_total_tokens) for pool in limits.pools)
        super().__init__(structs.replace(limits, pools=pools))
        self.spec_of = served.spec_of
        self._served = served
        self.mistake = mistake

    def run(self, scheduled_req, pages, index, result, version, spec):
        self.weights = self._served.weights
        super().run(structs.replace(scheduled_req, adapter=spec.adapter), pages, index, result, version, spec)
        if index in result.logprobs:
            token = self.mistake()
            token = result.tokens[index][0] if token is None else token
            result.logprobs[index] = [structs.replace(result.logprobs[index][0], token=token, logprob=0.0)]


def speculator(runner, limits, draft_model=None):
    """The clock stands still, so the speculator keeps its first estimate: that draft tokens are almost free."""
    drafter = (
        ModelDrafter(draft_model, limits, VOCAB, DraftCostRatio(0.001), lambda: 0.0) if draft_model else NgramDrafter()
    )
    return Speculator(runner, drafter, StepCosts(knee=1000), lambda: 0.0)


def speculating(runner, config, rng):
    if rng.random() < 0.2 or config.limits.has_answer_window:
        return speculator(runner, config.limits)
    draft_model = FakeDraftModel(
        runner, config.limits, lambda: rng.randrange(VOCAB + 1) if rng.random() < 0.2 else None
    )
    draft_model.should_fail = runner.should_fail
    return speculator(runner, config.limits, draft_model)
