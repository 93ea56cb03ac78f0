"""How keys and values are rounded, and attention over several blocks of keys, in both precisions."""

from functools import cache

import numpy as np
import pytest

from headrace.backends.backend import KvShape
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import HeadShape
from headrace.backends.reference import ReferenceBackend
from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS
from tests.backends.cpu.rig import logprobs

LENGTH, PAGES_PER_SLOT, BATCH_SLOTS = 600, 38, 4
LIMITS = Limits(
    PAGES_PER_SLOT * PAGE_TOKENS, (PoolSpec(BATCH_SLOTS * PAGES_PER_SLOT * PAGE_TOKENS),), BATCH_SLOTS, 1024
)
TOKENS = list(range(LENGTH))
SHAPES = [HeadShape(3, 3, 6), HeadShape(7, 1, 20), HeadShape(6, 2, 64), HeadShape(2, 1, 80)]

either_precision = pytest.mark.parametrize("int8", [False, True], ids=["int16", "int8"])
any_shape = pytest.mark.parametrize("heads", SHAPES, ids=lambda heads: f"{heads.query}x{heads.kv}x{heads.size}")


class Layer:
    """Attention alone: token `t` has row `t` of `qkv`, and the logits are the first outputs of the last head."""

    def __init__(self, backend, heads, int8, qkv):
        ops, width = backend.ops, heads.query * heads.size
        table = ops.matrix([qkv.reshape(len(qkv), -1).astype(np.float32)])
        head = ops.matrix([np.eye(heads.size, width, width - heads.size, np.float32)])
        rotary = ops.rotary(np.zeros(heads.size // 2, np.float32), 1)

        def forward(context):
            queries = ops.rope_store(context, ops.embed(context, table), 0, heads, rotary)
            attended = ops.attention(context, queries, 0, heads, heads.size**-0.5)
            return ops.linear(ops.select_logits_rows(context, attended), head)

        self.size, self.compiled = heads.size, backend.compile(forward, KvShape.uniform(1, heads, int8), LIMITS)
        self.tables = (
            np.random.default_rng(0)
            .permutation(BATCH_SLOTS * PAGES_PER_SLOT)
            .astype(np.int32)
            .reshape(1, BATCH_SLOTS, -1)
        )

    def __call__(self, *sequences):
        return logprobs(self.compiled, sequences, self.tables, self.size)


def random_qkv(heads):
    return np.random.default_rng(0).normal(0, 1.5, (LENGTH, heads.query + 2 * heads.kv, heads.size))


def exact(heads, qkv):
    """Returns what `Layer` would compute for all of `qkv` in order, if nothing were rounded."""
    queries, keys, values = qkv[:, heads.query - 1], qkv[:, heads.query + heads.kv - 1], qkv[:, -1]
    scores = np.where(np.tri(len(qkv)), queries @ keys.T * heads.size**-0.5, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    logits = weights / weights.sum(axis=1, keepdims=True) @ values
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@cache
def int8_reference(heads):
    return Layer(ReferenceBackend(), heads, True, random_qkv(heads))((0, 0, TOKENS))


@any_shape
def test_16_bits_are_nearly_exact(backend, heads):
    qkv = random_qkv(heads)
    error = np.abs(Layer(backend, heads, False, qkv)((0, 0, TOKENS)) - exact(heads, qkv))
    assert error.max() < 3e-3
    assert error.mean() < 2e-4


@any_shape
def test_8_bits_agree_with_the_reference(backend, heads):
    qkv = random_qkv(heads)
    found = Layer(backend, heads, True, qkv)((0, 0, TOKENS))
    assert np.abs(found - int8_reference(heads)).mean() < 3e-4
    assert 1e-3 < np.abs(found - exact(heads, qkv)).mean() < 1e-2


def test_one_large_channel_does_not_use_up_a_keys_8_bits(backend):
    heads = HeadShape(1, 1, 64)
    qkv = random_qkv(heads)
    qkv[:, 1, 5] += 60
    # Rounding these keys as they are gives an error of 0.07.
    assert np.abs(Layer(backend, heads, True, qkv)((0, 0, TOKENS)) - exact(heads, qkv)).mean() < 0.02


@either_precision
@pytest.mark.parametrize("size", [1e-30, 0, 1, 1e9])
def test_sums_do_not_overflow_when_all_keys_and_values_are_alike(backend, int8, size):
    heads = HeadShape(1, 1, 128)
    qkv = np.zeros((LENGTH, 3, heads.size))
    qkv[:, :2], qkv[:, 2, 0] = size, 3
    np.testing.assert_allclose(Layer(backend, heads, int8, qkv)((0, 0, TOKENS)), exact(heads, qkv), atol=0.02)


@either_precision
@any_shape
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_decodes_that_share_a_prefix_get_the_same_bits_as_a_prompt(backend, heads, int8, threads):
    """With few queries, threads divide the keys between them."""
    qkv = random_qkv(heads)
    expected = Layer(backend, heads, int8, qkv)((0, 0, TOKENS))
    layer = Layer(CpuBackend(threads, backend.instruction_set), heads, int8, qkv)
    positions = [590, 511, 300, 7]
    for batch_slot, (position, shared_pages) in enumerate(zip(positions, [0, 30, 16, 0], strict=True)):
        layer.tables[0, batch_slot, :shared_pages] = layer.tables[0, 0, :shared_pages]
        layer((batch_slot, shared_pages * PAGE_TOKENS, TOKENS[shared_pages * PAGE_TOKENS : position]))
    for count in (1, 3):
        found = layer(*[(batch_slot, at, TOKENS[at : at + count]) for batch_slot, at in enumerate(positions)])
        assert np.array_equal(found, np.concatenate([expected[at : at + count] for at in positions]))
        positions = [at + count for at in positions]


@either_precision
@pytest.mark.parametrize("broken", [np.nan, np.inf])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_what_is_not_finite_spoils_only_the_tokens_that_see_it(backend, int8, broken, part):
    heads = HeadShape(1, 1, 20)
    qkv = random_qkv(heads)
    expected = Layer(backend, heads, int8, qkv)((0, 0, TOKENS[:301]))
    qkv[301, part, 3] = broken
    layer = Layer(backend, heads, int8, qkv)
    found = layer((0, 0, TOKENS))
    assert np.isnan(found[301:]).all()
    assert np.array_equal(found[:301], expected)
    assert np.array_equal(layer((0, 300, [300])), expected[300:])  # the stale NaN is in the next slot
