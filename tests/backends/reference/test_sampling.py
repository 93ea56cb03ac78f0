"""The oracle itself, against values worked out by hand."""

import math
from collections import Counter

import numpy as np
import pytest

from headrace.backends.backend import NO_TOKEN, LogitsRequest
from headrace.backends.reference.sampling import sample, uniform
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import LogitEdits

LOGITS = np.log([0.1, 0.4, 0.2, 0.3]).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"logit_bias": ((0, math.log(5)),)}, [5, 4, 2, 3]),
    ],
)
def test_samples_follow_the_filtered_distribution(options, weights):
    logits_request = LogitsRequest(0, Sampler(**{"temperature": 1.0} | options))
    counts = Counter(sample(LOGITS, logits_request, position)[0] for position in range(2000))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(np.divide(weights, sum(weights)), abs=0.035)


def test_seed_sample_index_and_position_each_change_the_random_number():
    assert len({uniform(seed, choice, at) for seed in range(8) for choice in range(8) for at in range(8)}) == 512


def test_penalties_count_the_history():
    sampler = Sampler(repetition_penalty=2.0, frequency_penalty=0.5, presence_penalty=0.25)
    logits_request = LogitsRequest(0, sampler, LogprobOptions(token_ids=(0, 1, 2)), LogitEdits([0, 1, 0]))
    token, logprob = sample(np.array([4, -1, 1], np.float32), logits_request, 0)
    assert token == 2
    assert np.subtract(logprob.asked, logprob.logprob) == pytest.approx([0.75 - 1, -2.75 - 1, 0])


def test_logprobs_come_after_bans_and_masks_but_before_filters():
    edits = LogitEdits([], banned=frozenset({1}), allowed=bytes([0b1110]))
    logits = np.concatenate([LOGITS, np.ones(10, np.float32)])  # past the end of the mask
    token, logprob = sample(logits, LogitsRequest(0, Sampler(1.0, top_k=1), LogprobOptions(4, (0,)), edits), 0)
    assert (token, logprob.logprob) == (3, pytest.approx(math.log(0.6)))
    assert [other for other, _ in logprob.top] == [3, 2]
    assert logprob.asked == (np.finfo(np.float32).min,)


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1.0, top_k=1), Sampler(1.0, top_p=0.1)])
def test_equal_logits_rank_by_token_id(sampler):
    assert sample(np.array([0, 1, 1, 1], np.float32), LogitsRequest(0, sampler), 0)[0] == 1


@pytest.mark.parametrize("logits", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("sampler_or_token", [Sampler(), Sampler(1.0), 0])
def test_broken_logits_give_no_token(logits, sampler_or_token):
    assert sample(np.array(logits, np.float32), LogitsRequest(0, sampler_or_token, LogprobOptions()), 0) == (
        NO_TOKEN,
        None,
    )
