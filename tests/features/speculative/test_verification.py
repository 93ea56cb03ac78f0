"""How a runner verifies draft tokens."""

import numpy as np
import pytest

from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import DraftToken, LogitEdits, ScheduledRequest
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import generate, load, run

CONFIG = TINY_LLAMA | {"vocab_size": 301}
POISON = 300  # its embedding is NaN
PROMPT = list(range(10, 24))
NOTHING_ALLOWED = LogitEdits([], allowed=bytes(38))


@pytest.fixture(scope="module", params=["reference", "cpu"])
def runner(tmp_path_factory, request):
    weights = random_weights(CONFIG)
    weights["model.embed_tokens.weight"][POISON] = np.nan
    return load(write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG, weights), request.param)[0]


@pytest.fixture(scope="module")
def right(runner):
    return [scored.token for scored in generate(runner, PROMPT, 8)[1]]


def verify(runner, draft_tokens, pages=(1, 2), start=0, tokens=PROMPT):
    result = run(
        runner,
        ScheduledRequest(1, 1, start, tokens, (list(pages),), Sampler(), LogprobOptions(), draft_tokens=draft_tokens),
    )
    assert not result.errors and [scored.token for scored in result.logprobs[0]] == result.tokens[0]
    return result.tokens[0]


@pytest.mark.parametrize("wrong", range(5))
def test_tokens_end_with_the_sample_that_a_draft_token_missed(runner, right, wrong):
    draft_tokens = [DraftToken(token ^ (index == wrong), None) for index, token in enumerate(right[:4])]
    assert verify(runner, draft_tokens) == right[: wrong + 1]


def test_a_failure_behind_a_draft_token_does_not_fail_the_request(runner, right):
    assert verify(runner, [DraftToken(right[0], None), DraftToken(POISON, None), DraftToken(5, None)]) == right[:2]
    assert verify(runner, [DraftToken(right[0], None), DraftToken(right[1], NOTHING_ALLOWED)]) == right[:2]


def test_a_page_that_was_lent_for_draft_tokens_may_be_exchanged(runner, right):
    verify(runner, [DraftToken(right[0], None), DraftToken(5, None), DraftToken(5, None)], pages=(1, 2))
    verify(runner, [DraftToken(token, None) for token in right[2:5]], pages=(1, 3), start=15, tokens=right[1:2])
    run(runner, ScheduledRequest(2, 2, 0, [7] * 16, ([2],), None))
    assert verify(runner, [DraftToken(right[6], None)], pages=(1, 3), start=19, tokens=right[5:6]) == right[6:]
