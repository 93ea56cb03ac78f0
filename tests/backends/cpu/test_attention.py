"""Attention with sliding and answer windows, soft caps, sinks and latent heads."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from headrace.backends.backend import AnswerWindows
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import HeadShape, Norm
from headrace.backends.reference import ReferenceBackend
from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for
from tests.backends.cpu.rig import limits_for, logprobs, windowed_shape

LENGTH, PAGES_PER_SLOT, BATCH_SLOTS, OUTPUTS = 600, 38, 4, 7
TOKENS, POISON = list(range(LENGTH)), LENGTH
NAN_PAGE = BATCH_SLOTS * PAGES_PER_SLOT


@dataclass(frozen=True)
class Case:
    heads: HeadShape
    window: int = 0
    cap: float | None = None
    sinks: bool = False
    int8: bool = False
    block: int = 0
    prompt: int = 0  # the length of the prompt, which stays visible beside an `answer_window`
    answer_window: int = 0

    def __str__(self):
        extras = [f"{name}={value}" for name, value in vars(self).items() if value and name != "heads"]
        return "-".join([f"{self.heads.query}x{self.heads.kv}x{self.heads.size}x{self.heads.latent}", *extras])


CASES = [
    Case(HeadShape(3, 3, 6), window=1),
    Case(HeadShape(7, 1, 20), window=37, sinks=True),
    Case(HeadShape(4, 2, 64), window=300, cap=3.0, sinks=True),
    Case(HeadShape(2, 1, 16), window=256, int8=True),
    Case(HeadShape(2, 2, 10), cap=50.0, sinks=True),
    Case(HeadShape(3, 1, 20), prompt=5, answer_window=1),
    Case(HeadShape(2, 2, 16), prompt=256, answer_window=40, int8=True),
    Case(HeadShape(4, 2, 8), prompt=230, answer_window=70, cap=3.0),
    Case(HeadShape(9, 1, 16, latent=10)),
    Case(HeadShape(2, 1, 160, latent=136), window=270, cap=4.0, sinks=True),
]


class Layer:
    """One attention layer, with RoPE on part of each head. The logits are random projections of its output."""

    def __init__(self, backend, case):
        ops, heads, rng = backend.ops, case.heads, np.random.default_rng(0)

        def table(width):
            rows = rng.normal(0, 1.3, (LENGTH + 1, width)).astype(np.float32)
            rows[POISON] = np.nan
            return ops.matrix([rows])

        inputs = table((heads.query + (0 if heads.latent else 2 * heads.kv)) * heads.size)
        keys, width = table(heads.size), heads.query * heads.value_size
        head = ops.matrix([rng.normal(0, width**-0.5, (OUTPUTS, width)).astype(np.float32)])
        norm = Norm(ops.vector(rng.uniform(0.5, 1.5, heads.value_size).astype(np.float32)), 1e-5)
        rotary = ops.rotary(rng.uniform(0, 1, (heads.size - heads.latent) // 3).astype(np.float32), 1.1)
        sinks = ops.vector(rng.normal(2, 2, heads.query).astype(np.float32)) if case.sinks else None

        def forward(context):
            x = ops.embed(context, inputs)
            if heads.latent:
                queries = ops.latent_store(context, x, ops.embed(context, keys), 0, heads, rotary, norm)
            else:
                queries = ops.rope_store(context, x, 0, heads, rotary, key_norm=norm)
            attended = ops.attention(context, queries, 0, heads, heads.size**-0.5, case.cap, sinks)
            return ops.linear(ops.select_logits_rows(context, attended), head)

        kv = windowed_shape(1, heads, case.window, (0,), case.answer_window, case.int8, case.block or 1)
        tokens = (NAN_PAGE + 1) * 16
        limits = Limits(PAGES_PER_SLOT * PAGE_TOKENS, (PoolSpec(tokens),), BATCH_SLOTS, 1024)
        self.case, self.compiled = case, backend.compile(forward, kv, limits_for(kv, limits))
        pages = [rng.permutation(NAN_PAGE) for _ in kv.groups]
        self.tables = np.array(pages, np.int32).reshape(-1, BATCH_SLOTS, PAGES_PER_SLOT)
        logprobs(self.compiled, [(0, 0, [POISON] * 16)], np.full_like(self.tables, NAN_PAGE), read=[])

    def __call__(self, *sequences):
        """Runs the sequences, with the pages outside each one's window replaced by a page of NaN."""
        tables = self.tables.copy()
        for batch_slot, start, _ in sequences if self.case.window else ():
            tables[1, batch_slot, : max(0, start + 1 - self.case.window) // PAGE_TOKENS] = NAN_PAGE
        if not (window := self.case.answer_window):
            return logprobs(self.compiled, sequences, tables, OUTPUTS)
        for batch_slot, start, _ in sequences:
            tables[0, batch_slot, pages_for(self.case.prompt) : max(0, start + 1 - window) // PAGE_TOKENS] = NAN_PAGE
        answer_windows = AnswerWindows(window, np.full(len(sequences), self.case.prompt, np.int32))
        return logprobs(self.compiled, sequences, tables, OUTPUTS, answer_windows=answer_windows)


@cache
def expected_of(case):
    return Layer(ReferenceBackend(), case)((0, 0, TOKENS))


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture
def one_prefill(backend, case):
    return _one_prefill(backend.instruction_set, case)


@cache
def _one_prefill(instruction_set, case):
    return Layer(CpuBackend(2, instruction_set), case)((0, 0, TOKENS))


def test_a_prompt_agrees_with_the_reference(case, one_prefill):
    error = np.abs(one_prefill - expected_of(case))
    assert error.max() < (2e-2 if case.int8 else 5e-3)
    assert error.mean() < 5e-4


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_that_shares_a_prefix_gets_the_same_bits_as_a_prompt(backend, case, one_prefill, threads):
    layer, rng = Layer(CpuBackend(threads, backend.instruction_set), case), np.random.default_rng(threads)
    positions = [520, 30 * PAGE_TOKENS, 31 * PAGE_TOKENS, 0]
    assert np.array_equal(layer((0, 0, TOKENS[:520])), one_prefill[:520])
    for batch_slot, at in enumerate(positions[1:], 1):
        layer.tables[:, batch_slot, : at // PAGE_TOKENS] = layer.tables[:, 0, : at // PAGE_TOKENS]
    while live := [batch_slot for batch_slot in range(3) if positions[batch_slot] < LENGTH]:
        rows = rng.permutation([*live, 3])[: rng.integers(1, BATCH_SLOTS + 1)]
        sequences = [
            (batch_slot, positions[batch_slot], TOKENS[positions[batch_slot] :][: rng.choice([1, 1, 2, 19])])
            for batch_slot in rows
        ]
        assert np.array_equal(layer(*sequences), np.concatenate([one_prefill[tokens] for *_, tokens in sequences]))
        for batch_slot, _, tokens in sequences:
            positions[batch_slot] += len(tokens)


@pytest.mark.parametrize("block", [4, 32])
def test_a_token_sees_its_whole_block_however_blocks_are_batched(backend, block):
    case = Case(HeadShape(4, 2, 20), block=block)
    layer = Layer(backend, case)
    one_prefill = layer((0, 0, TOKENS))
    assert np.abs(one_prefill - expected_of(case)).max() < 5e-3
    for start in range(0, LENGTH, 3 * block):
        tokens = TOKENS[start : start + 3 * block]
        assert np.array_equal(layer((1, start, tokens), (2, 0, TOKENS[:block]))[:-block], one_prefill[tokens])
    poisoned = np.isnan(layer((3, 0, [*TOKENS[:250], POISON, *TOKENS[251:]]))).any(1)
    assert poisoned.tolist() == [position >= 250 // block * block for position in TOKENS]


def test_nan_spoils_only_the_tokens_that_see_it(backend, case, one_prefill):
    found = Layer(backend, case)((0, 0, [*TOKENS[:250], POISON, *TOKENS[251:]]))
    poisoned = np.s_[250 : 250 + (case.window or (case.prompt <= 250 and case.answer_window) or LENGTH)]
    assert np.isnan(found[poisoned]).all()
    assert np.array_equal(np.delete(found, poisoned, 0), np.delete(one_prefill, poisoned, 0))


def test_a_prompt_continues_in_another_pool(backend, case, one_prefill):
    source, target = Layer(backend, case), Layer(backend, case)
    source((0, 0, TOKENS[:45]))
    for group in range(len(source.tables)):
        data = source.compiled.pools[group].read(source.tables[group, 0, :3], 37)
        target.compiled.pools[group].write(target.tables[group, 1, :3], data)
    assert np.array_equal(target((1, 37, [37])), one_prefill[37:38])


def test_a_latent_key_is_stored_once_and_layers_only_in_their_own_pool():
    compiled = Layer(CpuBackend(1), CASES[-1]).compiled
    assert compiled.pools[0].layout.page_bytes == 0
    assert compiled.pools[1].layout.page_bytes == PAGE_TOKENS * (160 * 2 + 2 * 4)
