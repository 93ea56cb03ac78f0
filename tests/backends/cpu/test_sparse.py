"""Sparse attention over the keys that an indexer selects, read from the KV pool or through a device buffer."""

from functools import cache

import numpy as np
import pytest

from headrace.backends.backend import Batch, CacheGroup, KvShape, LogitsRequest
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import HeadShape, Indexer, IndexerInputs, Norm
from headrace.backends.reference import ReferenceBackend
from headrace.core.cache_group import BufferedDecodes, CacheKind, PoolSpec
from headrace.core.info import Limits
from headrace.core.sampling import LogprobOptions
from headrace.core.step import PAGE_TOKENS
from tests.backends.cpu.rig import limits_for, logprobs

LENGTH, PAGES_PER_SLOT, BATCH_SLOTS, OUTPUTS = 400, 140, 3, 7
TOKENS, POISON = list(range(LENGTH)), LENGTH
SMALL = CacheGroup(CacheKind.LATENT, (0,), HeadShape(3, 1, 16, latent=10), indexer=Indexer(19, 10, 9))
# Two blocks of keys, and tiles of heads.
LARGE = CacheGroup(CacheKind.LATENT, (0,), HeadShape(37, 1, 96, latent=72), indexer=Indexer(70, 36, 270))
shapes = pytest.mark.parametrize("shape", [SMALL, LARGE], ids=["small", "large"])


class Layer:
    """One attention layer, whose logits are random projections of its output."""

    def __init__(self, backend, shape, buffer=0, index_scale=1.0):
        ops, heads, indexer, rng = backend.ops, shape.heads, shape.indexer, np.random.default_rng(0)

        def table(width, scale=1.0):
            rows = rng.normal(0, scale, (LENGTH + 1, width)).astype(np.float32)
            rows[POISON] = np.nan
            return ops.matrix([rows])

        tables, width = [table(heads.query * heads.size), table(heads.size)], heads.query * heads.latent
        head = ops.matrix([rng.normal(0, width**-0.5, (OUTPUTS, width)).astype(np.float32)])
        norm = Norm(ops.vector(rng.uniform(0.5, 1.5, heads.latent).astype(np.float32)), 1e-5)
        rotary = ops.rotary(rng.uniform(0, 1, (heads.size - heads.latent) // 2).astype(np.float32), 1.1)
        if indexer:
            tables += [table(indexer.heads * indexer.size), table(indexer.size), table(indexer.heads, index_scale)]

        def forward(context):
            queries, key, *index = (ops.embed(context, each) for each in tables)
            if indexer:
                attended = ops.sparse_attention(context, queries, key, IndexerInputs(*index), 0, rotary, norm, 0.2)
            else:
                rotated = ops.latent_store(context, queries, key, 0, heads, rotary, norm)
                attended = ops.attention(context, rotated, 0, heads, 0.2)
            return ops.linear(ops.select_logits_rows(context, attended), head)

        tokens = BATCH_SLOTS * PAGES_PER_SLOT * PAGE_TOKENS
        device = [CacheGroup(CacheKind.HOST_OFFLOADED, shape.layers, heads, buffer)] if buffer else []
        kv = KvShape((shape, *device))
        self.compiled = backend.compile(
            forward, kv, limits_for(kv, Limits(tokens, (PoolSpec(tokens),), BATCH_SLOTS, 2300))
        )
        pages = [rng.permutation(BATCH_SLOTS * PAGES_PER_SLOT) for _ in range(2 if buffer else 1)]
        self.tables = np.array(pages, np.int32).reshape(-1, BATCH_SLOTS, PAGES_PER_SLOT)

    def __call__(self, *sequences, read=None):
        return logprobs(self.compiled, sequences, self.tables, OUTPUTS, read=read)

    def stage(self, length, buffer):
        """Copies batch slot 0 to the host pool, and corrupts the device pages that the buffer does not need."""
        host, device = self.tables[:, 0, : -(-length // PAGE_TOKENS)].tolist()
        data, kept = self.compiled.pools[1].read(device, length), -(-buffer // PAGE_TOKENS)
        self.compiled.pools[0].write(host, data)
        if device[kept:]:
            self.compiled.pools[1].write(device[kept:], np.full_like(data[kept:], 255))

    def decode(self, position, tokens=1, buffered=1):
        """Returns the logprobs and the number of buffer misses."""
        arrays = [TOKENS[position : position + tokens], [0, tokens], [position], [0]]
        logits_requests = [LogitsRequest(0, 0, LogprobOptions(token_ids=tuple(range(OUTPUTS))))]
        batch = Batch(*(np.array(each, np.int32) for each in arrays), self.tables, logits_requests)
        batch.group_inputs[1] = BufferedDecodes(buffered)
        sampler_output = self.compiled.launch(batch).wait()
        return sampler_output.logprobs[0].asked, sampler_output.group_outputs[1].keys


def backend_for(instruction_set):
    return CpuBackend(2, instruction_set) if instruction_set else ReferenceBackend()


@cache
def one_prefill(instruction_set, shape):
    return Layer(backend_for(instruction_set), shape)((0, 0, TOKENS))


@cache
def end_of_a_long_sequence(instruction_set):
    return Layer(backend_for(instruction_set), SMALL)((0, 0, (TOKENS * 6)[:2200]), read=range(2180, 2200))


def through_a_buffer(instruction_set, shape, prompt, buffer):
    layer = Layer(backend_for(instruction_set), shape, buffer)
    layer((0, 0, TOKENS[100:180]), read=[])  # leaves another sequence's keys in the slots
    prefill = layer((0, 0, TOKENS[:prompt]))
    layer.stage(prompt, buffer)
    scores, misses = zip(*map(layer.decode, range(prompt, prompt + 60)), strict=True)
    return np.concatenate([prefill, scores]), misses


@shapes
def test_a_prompt_agrees_with_the_reference(backend, shape):
    errors = np.abs(one_prefill(backend.instruction_set, shape) - one_prefill(None, shape)).max(axis=1)
    assert np.sum(errors > 2e-3) <= LENGTH // 100  # rounding may swap the last selected key for the next


def test_a_sequence_whose_index_scores_span_several_tasks(backend):
    errors = np.abs(end_of_a_long_sequence(backend.instruction_set) - end_of_a_long_sequence(None)).max(axis=1)
    assert np.sum(errors > 2e-3) <= 1


def test_only_a_sequence_longer_than_top_k_differs_from_dense_attention(backend):
    dense, chosen = (
        one_prefill(backend.instruction_set, CacheGroup(CacheKind.LATENT, (0,), LARGE.heads)),
        LARGE.indexer.top_k,
    )
    same = (one_prefill(backend.instruction_set, LARGE) == dense).all(axis=1)
    assert same[:chosen].all() and not same[chosen + 5 :].any()


@shapes
@pytest.mark.parametrize("threads", [1, 3])
def test_a_mixed_batch_gets_the_same_bits_as_a_prompt(backend, shape, threads):
    layer, rng = Layer(CpuBackend(threads, backend.instruction_set), shape), np.random.default_rng(threads)
    expected, positions = one_prefill(backend.instruction_set, shape), [330, 16 * PAGE_TOKENS, 0]
    assert np.array_equal(layer((0, 0, TOKENS[:330])), expected[:330])
    layer.tables[:, 1, :16] = layer.tables[:, 0, :16]
    while live := [batch_slot for batch_slot in range(2) if positions[batch_slot] < LENGTH]:
        rows = rng.permutation([*live, 2])[: rng.integers(1, BATCH_SLOTS + 1)]
        sequences = [
            (batch_slot, positions[batch_slot], TOKENS[positions[batch_slot] :][: rng.choice([1, 1, 2, 19])])
            for batch_slot in rows
        ]
        assert np.array_equal(layer(*sequences), np.concatenate([expected[tokens] for *_, tokens in sequences]))
        for batch_slot, _, tokens in sequences:
            positions[batch_slot] += len(tokens)


def test_a_tie_goes_to_the_earlier_token(backend):
    for each in (backend, ReferenceBackend()):
        texts = TOKENS[:40], [*TOKENS[:9], *TOKENS[100:130], 39], [*TOKENS[:8], 100, *TOKENS[9:40]]
        plain, later, chosen = (Layer(each, SMALL, index_scale=0)((0, 0, text))[-1] for text in texts)
        assert np.array_equal(plain, later) and not np.array_equal(plain, chosen)


def test_nan_spoils_the_tokens_after_it_and_no_other_sequence(backend):
    layer, expected = Layer(backend, SMALL), one_prefill(backend.instruction_set, SMALL)
    found = layer((0, 0, [*TOKENS[:50], POISON, *TOKENS[51:80]]), (1, 0, TOKENS[:80]))
    assert np.isnan(found[50:80]).all()
    assert np.array_equal(np.delete(found, np.s_[50:80], 0), np.concatenate([expected[:50], expected[:80]]))
    assert np.array_equal(layer((0, 0, TOKENS[:3])), expected[:3])


@pytest.fixture
def best():
    """Buffers are the same code on every instruction set."""
    return CpuBackend(2)


@pytest.mark.parametrize(
    ("shape", "prompt", "buffer"), [(SMALL, 200, 9), (SMALL, 3, 18), (SMALL, 100, 70), (LARGE, 290, 280)]
)
def test_a_buffer_changes_no_bit_and_misses_what_the_reference_misses(best, shape, prompt, buffer):
    misses = []
    for name in (best.instruction_set, None):
        scores, found = through_a_buffer(name, shape, prompt, buffer)
        assert np.array_equal(scores, one_prefill(name, shape)[: prompt + 60])
        misses.append(found)
    assert misses[0] == misses[1]
    assert sum(found) > 0 == sum(found[: max(buffer - prompt, 0)])


def test_keys_that_every_token_selects_outlast_those_that_none_does(best):
    """All scores tie, so each token selects the first nine keys. Evicting by age alone would lose those."""
    layer = Layer(best, SMALL, buffer=12, index_scale=0)
    layer((0, 0, TOKENS[:5]))
    layer.stage(5, 12)
    assert sum(layer.decode(position)[1] for position in range(5, 80)) == 0


def test_pages_carry_their_index_keys_and_no_stale_data(best):
    source, target = Layer(best, SMALL), Layer(best, SMALL)
    source((0, 0, TOKENS[:37]))
    data = source.compiled.pools[0].read(source.tables[0, 0, :3].tolist(), 37)
    expected = source((0, 37, TOKENS[37:45]))
    assert np.array_equal(source.compiled.pools[0].read(source.tables[0, 0, :3].tolist(), 37), data)
    target.compiled.pools[0].write(target.tables[0, 1, :3].tolist(), data)
    assert np.array_equal(target((1, 37, TOKENS[37:45])), expected)


def test_what_a_buffer_cannot_serve_is_refused(best):
    with pytest.raises(ValueError, match="a buffer must hold all the keys"):
        Layer(best, SMALL, buffer=8)
    layer = Layer(best, SMALL, buffer=9)
    with pytest.raises(ValueError, match="a buffered sequence must have one token"):
        layer.decode(0, tokens=2)
    with pytest.raises(ValueError, match="buffered sequences"):
        layer.decode(0, buffered=2)
