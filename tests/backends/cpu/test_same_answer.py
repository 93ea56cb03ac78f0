"""A token's logprobs are the same bits, however the work around it is arranged."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import HeadShape
from headrace.core.step import PAGE_TOKENS
from tests.backends.cpu.rig import BATCH_SLOTS, LIMITS, POISON, Shape, logprobs, page_tables, prompt, toy_model

TOKENS = prompt(300)


@pytest.fixture(
    params=[
        Shape(HeadShape(2, 2, 6), dtype=np.float32),
        Shape(HeadShape(6, 2, 64)),
        Shape(HeadShape(7, 1, 20), dtype=np.float16),
    ],
    ids=str,
)
def shape(request):
    return request.param


@pytest.fixture
def alone(backend, shape):
    """The logprobs of a sequence that has a fresh compiled model to itself."""

    def run(tokens):
        found = logprobs(toy_model(backend, shape), [(0, 0, tokens)])
        assert np.isfinite(found).all()
        return found

    return run


@pytest.fixture
def compiled(backend, shape):
    return toy_model(backend, shape)


@pytest.mark.parametrize("chunk", [1, 2, 5, 16, 127])
def test_chunks(compiled, alone, chunk):
    found = [logprobs(compiled, [(0, start, TOKENS[start : start + chunk])]) for start in range(0, len(TOKENS), chunk)]
    assert np.array_equal(np.concatenate(found), alone(TOKENS))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_thread_counts(backend, shape, alone, threads):
    compiled = toy_model(CpuBackend(threads, backend.instruction_set), shape)
    assert np.array_equal(logprobs(compiled, [(0, 0, TOKENS)]), alone(TOKENS))


def test_random_batches_on_shuffled_pages(compiled, alone):
    rng, tables = np.random.default_rng(0), page_tables(seed=1)
    prompts = [prompt(rng.integers(100, 300), seed=batch_slot) for batch_slot in range(BATCH_SLOTS)]
    found = [[] for _ in prompts]
    while live := [
        batch_slot for batch_slot in rng.permutation(BATCH_SLOTS) if len(found[batch_slot]) < len(prompts[batch_slot])
    ]:
        starts = {batch_slot: len(found[batch_slot]) for batch_slot in live[: rng.integers(1, BATCH_SLOTS + 1)]}
        sequences = [
            (batch_slot, at, prompts[batch_slot][at : at + rng.choice([1, 1, 3, 40])])
            for batch_slot, at in starts.items()
        ]
        scores = iter(logprobs(compiled, sequences, tables))
        for batch_slot, _, tokens in sequences:
            found[batch_slot] += [next(scores) for _ in tokens]
    for tokens, scores in zip(prompts, found, strict=True):
        assert np.array_equal(scores, alone(tokens))


def test_sequences_that_share_pages(compiled, alone):
    """The batch's first sequence writes the prefix, and the others read it in the same step."""
    shared_pages = [17, 17, 16, 8, 17, 1, 17]
    tables, sequences, prompts = page_tables(seed=2), [(0, 0, TOKENS)], []
    for batch_slot, pages in enumerate(shared_pages, 1):
        tables[0, batch_slot, :pages] = tables[0, 0, :pages]
        prompts.append(TOKENS[: pages * PAGE_TOKENS] + prompt(batch_slot + 1, seed=batch_slot))
        sequences.append((batch_slot, pages * PAGE_TOKENS, prompts[-1][pages * PAGE_TOKENS : -1]))
    prefill = logprobs(compiled, sequences, tables)[len(TOKENS) :]
    decode = logprobs(compiled, [(batch_slot, len(p) - 1, p[-1:]) for batch_slot, p in enumerate(prompts, 1)], tables)
    expected = [alone(tokens)[pages * PAGE_TOKENS :] for tokens, pages in zip(prompts, shared_pages, strict=True)]
    assert np.array_equal(prefill, np.concatenate([scores[:-1] for scores in expected]))
    assert np.array_equal(decode, [scores[-1] for scores in expected])


@pytest.mark.parametrize("read", [[], [299], [0, 1, 130, 131, 257]])
def test_which_rows_get_logits(compiled, alone, read):
    expected = alone([*TOKENS, 5])
    assert np.array_equal(logprobs(compiled, [(0, 0, TOKENS)], read=read), expected[read])
    assert np.array_equal(logprobs(compiled, [(0, len(TOKENS), [5])]), expected[-1:])


def test_nan_left_in_pages_and_buffers(compiled, alone):
    assert np.isnan(logprobs(compiled, [(0, 0, [POISON] * LIMITS.context_length)])).all()
    found = [logprobs(compiled, [(0, start, TOKENS[start : start + 7])]) for start in range(0, len(TOKENS), 7)]
    assert np.array_equal(np.concatenate(found), alone(TOKENS))


@pytest.mark.parametrize("length", [1, 17, 128, 131])
def test_nan_in_a_later_token_or_a_neighbour(compiled, alone, length):
    found = logprobs(compiled, [(0, 0, [*TOKENS[:length], POISON, 3]), (1, 0, TOKENS[:length])])
    assert np.array_equal(found[:length], alone(TOKENS[:length]))
    assert np.isnan(found[length : length + 2]).all()
    assert np.array_equal(found[length + 2 :], found[:length])


def test_models_that_share_a_pool_from_several_threads(backend, shape, alone):
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(alone, [TOKENS] * 8))
    assert all(np.array_equal(scores, found[0]) for scores in found)
