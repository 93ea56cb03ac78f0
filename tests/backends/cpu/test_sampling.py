"""The native sampler against the reference, which uses the same random numbers."""

from collections import Counter

import numpy as np
import pytest

from headrace.backends.backend import NO_TOKEN, LogitsRequest
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import LogitEdits
from tests.backends.cpu.rig import fixed_logits_model, make_batch

LOWEST = float(np.finfo(np.float32).min)
SPREAD = np.random.default_rng(0).normal(0, 2, 1003)
TIED = np.random.default_rng(1).integers(-3, 3, 203)


def sample(backend, logits, sampler_or_token, options=None, edits=None, count=1):
    """Returns the sampler output for `count` consecutive positions."""
    batch = make_batch(
        [(0, 0, [0] * count)], [LogitsRequest(index, sampler_or_token, options, edits) for index in range(count)]
    )
    return fixed_logits_model(backend, logits).launch(batch).wait()


@pytest.mark.parametrize("logits", [SPREAD, TIED, [0.5]], ids=["spread", "tied", "single"])
@pytest.mark.parametrize(
    "sampler",
    [
        Sampler(),
        Sampler(1.0, seed=2**63 - 1, sample_index=3),
        Sampler(0.7, top_k=1),
        Sampler(0.7, top_k=50),
        Sampler(1.0, top_k=2**40),
        Sampler(1.3, top_p=0.9),
        Sampler(1.0, top_p=1e-9),
        Sampler(1.0, top_p=0.99999),
        Sampler(1.0, min_p=0.1),
        Sampler(1.0, min_p=1.0),
        Sampler(2.0, top_p=0.61, min_p=0.02),
        Sampler(2.0, top_k=90, top_p=0.81, min_p=0.2, seed=7),
    ],
    ids=lambda s: f"t{s.temperature}-k{s.top_k}-p{s.top_p}-m{s.min_p}",
)
def test_samples_and_logprobs_match_the_reference(backend, logits, sampler):
    options = LogprobOptions(top=40, token_ids=(0, len(logits) - 1))
    found, expected = (sample(each, logits, sampler, options, count=60) for each in (backend, ReferenceBackend()))
    assert found.tokens == expected.tokens
    assert_same_logprobs(found.logprobs[59], expected.logprobs[59])


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.97, 1])
@pytest.mark.parametrize("decimals", [1, 6], ids=["tied", "distinct"])
def test_a_nucleus_of_thousands_matches_the_reference(backend, top_p, decimals):
    logits, sampler = np.random.default_rng(2).normal(0, 0.5, 5001).round(decimals), Sampler(1.0, top_p=top_p)
    found, expected = (sample(each, logits, sampler, count=20).tokens for each in (backend, ReferenceBackend()))
    assert found == expected


def assert_same_logprobs(found, expected):
    assert found.token == expected.token
    assert found.logprob == pytest.approx(expected.logprob, abs=1e-5)
    assert found.asked == pytest.approx(expected.asked, abs=1e-5)
    assert [token for token, _ in found.top] == [token for token, _ in expected.top]
    assert dict(found.top) == pytest.approx(dict(expected.top), abs=1e-5)


@pytest.mark.parametrize("allowed", [None, b"\xf7\x55\x01", b"\xaa" * 200])
def test_edits_match_the_reference(backend, allowed):
    sampler = Sampler(
        0.9, repetition_penalty=1.7, frequency_penalty=0.3, presence_penalty=-0.2, logit_bias=((1, 4.0), (5, 9.0))
    )
    edits = LogitEdits([6, 1, 4, 6, 1002, 6, 0], frozenset({5, 7}), allowed)
    options = LogprobOptions(top=30, token_ids=tuple(range(len(SPREAD))))
    found, expected = (sample(each, SPREAD, sampler, options, edits, 20) for each in (backend, ReferenceBackend()))
    assert found.tokens == expected.tokens
    assert_same_logprobs(found.logprobs[0], expected.logprobs[0])


def test_a_known_tokens_logprob_ignores_logit_edits(backend):
    sampler_output = sample(backend, np.log([0.5, 0.125, 0.375]), 1, LogprobOptions(), LogitEdits([], frozenset({0})))
    assert sampler_output.tokens == [1]
    assert sampler_output.logprobs[0].logprob == pytest.approx(np.log(0.125))


@pytest.mark.parametrize(
    ("filters", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.4}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_samples_follow_the_distribution(backend, filters, shares):
    logits, counts = np.log([0.1, 0.4, 0.2, 0.3]), Counter()
    for seed in range(20):
        counts.update(sample(backend, logits, Sampler(1.0, seed=seed, **filters), count=300).tokens)
    assert set(counts) == set(np.flatnonzero(shares))
    assert [counts[token] / 6000 for token in range(4)] == pytest.approx(shares, abs=0.025)


def test_top_p_stops_as_soon_as_it_is_reached(backend):
    assert set(sample(backend, [1, 1, 1, 1], Sampler(1.0, top_p=0.5), count=100).tokens) == {0, 1}


@pytest.mark.parametrize("sampler_or_token", [Sampler(), Sampler(1.0, top_k=3), 2])
@pytest.mark.parametrize("where", [0, 18, 36])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_broken_logits_give_no_token(backend, sampler_or_token, where, broken):
    logits = np.zeros(37)
    logits[where] = broken
    sampler_output = sample(
        backend, logits, sampler_or_token, LogprobOptions(top=2), LogitEdits([], frozenset({where}))
    )
    assert (sampler_output.tokens, sampler_output.logprobs) == ([NO_TOKEN], {})


@pytest.mark.parametrize("edits", [LogitEdits([], allowed=b""), LogitEdits([], frozenset({0}), b"\x01")])
def test_ruling_out_every_token_gives_no_token(backend, edits):
    assert sample(backend, SPREAD, Sampler(1.0), edits=edits).tokens == [NO_TOKEN]


@pytest.mark.parametrize(
    ("temperature", "sampled"), [(5e-324, {2}), (1e-30, {2}), (1e30, {0, 2, 3}), (1e308, {0, 2, 3})]
)
def test_extreme_temperatures(backend, temperature, sampled):
    options = LogprobOptions(top=4, token_ids=(0, 1, 2, 3))
    sampler_output = sample(backend, [-40, -np.inf, 30, 29.99], Sampler(temperature, top_p=0.999), options, count=50)
    assert set(sampler_output.tokens) == sampled
    assert np.isfinite(sampler_output.logprobs[0].asked).all()
    assert sampler_output.logprobs[0].asked[1] == LOWEST
    assert 1 not in dict(sampler_output.logprobs[0].top)


def test_an_extreme_penalty_does_not_overflow(backend):
    sampler = Sampler(1.0, repetition_penalty=1e-300)
    assert sample(backend, [5, 1, -1], sampler, edits=LogitEdits([1, 2]), count=5).tokens == [1] * 5
