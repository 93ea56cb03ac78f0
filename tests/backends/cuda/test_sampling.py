"""The sampling kernels against the reference, which uses the same random numbers."""

import numpy as np
import pytest

from headrace.backends.backend import NO_TOKEN, LogitsRequest
from headrace.backends.cuda import compiled_model, staging
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import PENDING_TOKEN, LogitEdits
from tests.backends.cpu.rig import fixed_logits_model, make_batch
from tests.backends.cuda.rig import ON_GPU, ColdBackend

slow = pytest.mark.slow
SPREAD = np.random.default_rng(0).normal(0, 2, 301)
TIED = np.random.default_rng(1).integers(-2, 2, 70) * 1.0
TIED[TIED == 0] = np.random.default_rng(2).choice([0.0, -0.0], (TIED == 0).sum())
REPEATS = 40 if ON_GPU else 1


def check(logits, *requests):
    """Each request is the rest of a `LogitsRequest`. Returns the tokens."""
    logits_requests = [LogitsRequest(index, *request) for index, request in enumerate(requests)]
    batch = make_batch([(0, 0, [0] * len(logits_requests))], logits_requests)
    found, expected = (
        fixed_logits_model(backend, logits).launch(batch).wait() for backend in (ColdBackend(), ReferenceBackend())
    )
    assert found.tokens == expected.tokens
    assert found.logprobs.keys() == expected.logprobs.keys()
    for ours, theirs in zip(found.logprobs.values(), expected.logprobs.values(), strict=True):
        assert [token for token, _ in ours.top] == [token for token, _ in theirs.top]
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-5, rel=1e-6)
        assert (ours.logprob, *ours.asked) == pytest.approx((theirs.logprob, *theirs.asked), abs=1e-5, rel=1e-6)
    return found.tokens


def test_seeded_samples_match_the_reference():
    samplers = [Sampler(1.5, seed=2**63 - 1 - n, sample_index=n % 3, min_p=n % 2 * 0.1) for n in range(12)]
    assert len(set(check(SPREAD, (Sampler(),), *((sampler,) for sampler in samplers)))) > 6


@pytest.mark.parametrize("logits", [pytest.param(SPREAD, marks=slow), TIED, [0.5]], ids=["spread", "tied", "single"])
def test_filters_and_logprobs_match_the_reference(logits):
    samplers = [Sampler(3.0, top_k=30), Sampler(1.3, top_p=0.9), Sampler(2.0, 50, 0.81, 0.2, seed=7)]
    options = LogprobOptions(top=25, token_ids=(0, len(logits) - 1))
    check(logits, (Sampler(), options), *[(sampler, LogprobOptions()) for sampler in samplers] * REPEATS)


@slow
@pytest.mark.parametrize("logits", [SPREAD, TIED], ids=["spread", "tied"])
def test_the_ends_of_each_range(logits):
    samplers = [
        Sampler(1e-6),
        Sampler(1e6),
        Sampler(0.7, top_k=1),
        Sampler(1.0, top_k=2**40),
        Sampler(1.0, top_p=1e-9),
        Sampler(1.0, top_p=0.99999),
        Sampler(1.0, min_p=1.0),
    ]
    check(logits, *[(sampler, LogprobOptions()) for sampler in samplers] * REPEATS, (3, LogprobOptions(top=1024)))


@slow
@pytest.mark.parametrize(("sampler", "kept"), [(Sampler(1.0, top_k=3), 3), (Sampler(1.0, top_p=0.05), 4)])
def test_a_cut_through_equal_logits_keeps_the_lowest_ids(sampler, kept):
    assert set(check(np.zeros(70), *[(sampler,)] * 12)) == set(range(kept))


@slow
def test_a_real_vocabulary():
    """Few samples: among this many tokens, about one in a thousand falls within float32's rounding of the next."""
    logits = np.random.default_rng(0).normal(0, 3, 128256 if ON_GPU else 20011)
    check(logits, *[(Sampler(0.9, 2000, 0.9), LogprobOptions(top=20)), (Sampler(1.0),)] * min(REPEATS, 3))


def test_edits_match_the_reference():
    everything = LogprobOptions(token_ids=tuple(range(len(SPREAD))))
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.01, "presence_penalty": -0.2}
    sampler = Sampler(0.8, logit_bias=((3, 5.0), (4, -1.0), (9, 2.0)), **penalties)
    history = np.random.default_rng(0).integers(0, 40, 700).tolist()
    check(
        SPREAD,
        (sampler, everything, LogitEdits(history, frozenset({4, 300}))),
        (Sampler(), everything),
        (Sampler(logit_bias=((7, 1e12),)), everything),
        (sampler, everything, LogitEdits([3, 3], allowed=b"\xaa" * 200)),
        (Sampler(), LogprobOptions(top=20), LogitEdits([], allowed=b"\xf7\x55\x01")),
        (5, everything, LogitEdits([5], frozenset({5}))),
    )


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_broken_logits_give_no_token_even_where_they_are_ruled_out(broken):
    tokens = check(
        [1.0, broken, 2.0],
        (Sampler(), LogprobOptions(top=1), LogitEdits([], frozenset({1}))),
        (Sampler(1.0, top_p=0.5), None, LogitEdits([], allowed=b"\5")),
        (0, LogprobOptions()),
    )
    assert tokens == [NO_TOKEN] * 3


def test_a_row_with_every_token_banned_fails_alone():
    assert check([1.0, 2.0], (Sampler(1.0, top_k=1), None, LogitEdits([], allowed=b"")), (Sampler(),)) == [NO_TOKEN, 1]


def test_logits_come_in_blocks_and_outgrow_their_pinned_memory(monkeypatch):
    monkeypatch.setattr(compiled_model, "LOGITS_BLOCK", 4)
    monkeypatch.setattr(staging, "_FIRST_SIZE", 64)
    check(TIED, *((target, LogprobOptions(token_ids=(target + 1,) * target)) for target in range(9)), (Sampler(1.0),))


def test_a_pending_token_counts_in_the_history_unless_none_was_sampled():
    ours, sampler = fixed_logits_model(ColdBackend(graph_sizes=[2]), [1.0, 2.0, 3.0]), Sampler(presence_penalty=2)
    first = [LogitsRequest(0, sampler), LogitsRequest(1, sampler, None, LogitEdits([], allowed=b""))]
    second = [LogitsRequest(index, sampler, None, LogitEdits([PENDING_TOKEN])) for index in range(2)]
    steps = [
        ours.launch(make_batch([(3, 0, [0]), (1, 0, [0])], first)),
        ours.launch(make_batch([(1, 1, [PENDING_TOKEN]), (3, 1, [0])], second)),
    ]
    assert [step.wait().tokens for step in steps] == [[2, NO_TOKEN], [2, 1]]
