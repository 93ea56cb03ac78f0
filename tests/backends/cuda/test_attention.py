"""Attention at sizes that a whole pass would take too long to reach."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.backend import AnswerWindows, Batch
from headrace.backends.cuda.attention_planner import AttentionPlanner
from headrace.backends.cuda.batch_layout import NO_ADAPTERS, BatchLayout, GroupLayout
from headrace.backends.cuda.device import GpuSpec
from headrace.backends.cuda.kernels import attention, rope
from headrace.backends.ops import HeadShape
from headrace.core.step import PAGE_TOKENS, pages_for
from tests.backends.cuda.rig import device

H100 = GpuSpec("H100", 132, 227 << 10)
HEADS = HeadShape(3, 1, 24)


@dataclass(frozen=True)
class Case:
    heads: HeadShape = HEADS
    window: int = 0
    cap: float | None = None
    sinks: bool = False
    bidirectional: bool = False
    block: int = 1
    prompt: int = 0  # length of the prompt, which an answer window leaves visible


def tables_for(sequences, page_tables, torch_device, case, deterministic=False):
    """`sequences` holds `(start, count)` for each batch slot."""
    starts, counts = np.array(sequences, np.int32).T
    bounds, batch_slots = np.cumsum([0, *counts], dtype=np.int32), np.arange(len(sequences), dtype=np.int32)
    batch = Batch(np.zeros(bounds[-1], np.int32), bounds, starts, batch_slots, page_tables[None], [])
    batch.group_inputs = {0: AnswerWindows(case.window, np.full_like(batch_slots, case.prompt))} if case.prompt else {}
    spec = GpuSpec("", 132, device().spec.shared_bytes)
    planner = AttentionPlanner(
        spec, case.heads, deterministic, case.window, case.bidirectional, case.block, bool(case.prompt)
    )
    layout = BatchLayout(batch, [GroupLayout(planner, 0)], NO_ADAPTERS)
    return layout.unflatten(torch.from_numpy(layout.flatten()).to(torch_device))


def attended(case, sequences, deterministic=False):
    """Returns the kernel's result, the expected one, and the number of partial results.

    Every batch slot holds the same sequence, on pages of its own. A KV slot that no token sees holds NaN.
    """
    torch_device, random, heads = device().torch_device, torch.Generator().manual_seed(0), case.heads
    sinks = torch.randn(heads.query, generator=random) + 5 if case.sinks else None
    sequence = torch.randn((4400, 2 + heads.query, heads.size), generator=random).half()
    width, size = pages_for(max(map(sum, sequences))), heads.value_size
    page_tables = torch.randperm(len(sequences) * width, generator=random).view(-1, width).int()
    pool = torch.full((2, page_tables.numel(), 1, PAGE_TOKENS, heads.size), np.nan).half()
    queries, expected = [], []
    for batch_slot, (start, count) in enumerate(sequences):
        at = torch.arange(start + count)
        at = at[(at > start - (case.window or 2**31)) | (at < case.prompt)]
        pool[:, page_tables[batch_slot, at // PAGE_TOKENS], 0, at % PAGE_TOKENS] = sequence[at, :2].transpose(0, 1)
        keys, values = sequence[at, 0].double(), sequence[at, 0 if heads.latent else 1, :size].double()
        queries.append(sequence[start : start + count, 2:])
        scores = queries[-1].double() @ keys.T * 0.5
        if case.cap:
            scores = (scores / case.cap).tanh() * case.cap
        ages = torch.arange(start, start + count)[:, None, None] // case.block - at // case.block
        powers = scores.exp() * (
            case.bidirectional | (ages >= 0) & ((ages < (case.window or 2**31)) | (at < case.prompt))
        )
        expected.append(powers @ values / (powers.sum(-1) + (sinks.exp() if case.sinks else 0))[..., None])

    queries, pool = torch.cat(queries).flatten(1).to(torch_device), pool.to(torch_device).unbind()
    out = queries.new_full((len(queries), heads.query * size), np.nan)
    (work,) = tables_for(sequences, page_tables.numpy(), torch_device, case, deterministic).attention
    for part in work:
        extras = case.cap, sinks.to(torch_device) if case.sinks else None
        attention.attend(out, queries, pool, page_tables.to(torch_device), part, heads, 0.5, *extras)
    return out.cpu().double(), torch.cat(expected).flatten(1), sum(len(part.partials) for part in work)


LATENT = HeadShape(20, 1, 28, latent=20)  # in two tiles of ten


@pytest.mark.parametrize(
    ("case", "sequences", "partials"),
    [
        (Case(), [(127, 1), (128, 1), (700, 1)], 2 + 6),
        (Case(), [(1020, 9)], 2),  # the first rows see no key of the second split
        pytest.param(Case(), [(4300, 1), (2100, 50)], 34 + 2 * 3, marks=pytest.mark.slow),
        (Case(window=1), [(0, 3), (4000, 1)], 2),
        (Case(window=200, cap=3.0, sinks=True), [(4000, 1), (5, 1), (300, 45)], 2 + 1),
        pytest.param(Case(window=1030, sinks=True), [(3000, 50)], 2 * 2, marks=pytest.mark.slow),
        (Case(window=20, prompt=150), [(600, 1), (140, 45), (1100, 3), (70, 1)], 5 + 2),
        (Case(bidirectional=True), [(0, 50), (1020, 9), (3, 1)], 2 + 1),
        (Case(block=32), [(0, 64), (992, 40)], 2),
        (Case(LATENT), [(260, 1), (14, 3)], 2),
    ],
)
def test_split_keys_merge_to_the_plain_result(case, sequences, partials):
    found, expected, split = attended(case, sequences)
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-3)
    assert split == partials


@pytest.mark.parametrize(
    "case",
    [
        Case(window=70, cap=3.0, sinks=True),
        Case(window=3, prompt=60),
        pytest.param(Case(LATENT, window=70), marks=pytest.mark.slow),
    ],
)
def test_deterministic_rows_do_not_depend_on_where_their_tile_begins(case):
    whole, expected, _ = attended(case, [(125, 20)], deterministic=True)
    torch.testing.assert_close(whole, expected, rtol=0, atol=3e-3)
    assert torch.equal(whole, attended(case, [(125, 9), (134, 1), (135, 10)], deterministic=True)[0])


def test_a_page_past_two_billion_values_is_written_and_read():
    torch_device, page = device().torch_device, 2**31 // (PAGE_TOKENS * HEADS.size) + 2
    # Only the last page is ever touched, so the rest takes no host memory.
    both = torch.empty((page + 2, 1, PAGE_TOKENS, HEADS.size), dtype=torch.half, device=torch_device)
    pool, page_tables = (both[:-1], both[1:]), np.array([[page]], np.int32)
    tables = tables_for([(0, 1)], page_tables, torch_device, Case())
    qkv = torch.arange(5 * HEADS.size, dtype=torch.half, device=torch_device)[None] / 64
    cos_sin = rope.cos_sin_for(tables.tokens, rope.RopeParams(torch.ones(HEADS.size // 2, device=torch_device), 1))
    queries = rope.rope_store(qkv, tables.slots[0], cos_sin, pool, HEADS, (None, 0.0), (None, 0.0))
    out = torch.empty_like(queries)
    attention.attend(out, queries, pool, torch.from_numpy(page_tables).to(torch_device), *tables.attention[0], HEADS, 1)
    torch.testing.assert_close(out[0], qkv[0, -HEADS.size :].repeat(3))


lengths = st.integers(0, 300) | st.integers(0, 131_072)


@given(st.lists(st.tuples(lengths, st.just(1) | st.integers(1, 200)), min_size=1, max_size=20), st.booleans())
def test_splits_cover_each_tokens_keys_once(shapes, deterministic):
    firsts = np.cumsum([0] + [count for _, count in shapes])
    sequences = np.array(
        [(firsts[batch_slot], count, start, batch_slot) for batch_slot, (start, count) in enumerate(shapes)]
    )
    covered = np.zeros(firsts[-1], int)
    for plan in AttentionPlanner(H100, HeadShape(28, 4, 128), deterministic).plan(sequences):
        merges = {token: range(first, first + parts) for token, _, first, parts in plan.merges.tolist()}
        for token, count, position, batch_slot, start, end, partial, _ in sorted(plan.splits.tolist()):
            assert (
                position - shapes[batch_slot][0] == token - firsts[batch_slot]
                and token + count <= firsts[batch_slot + 1]
            )
            assert (covered[token : token + count] == start).all() and start % plan.tile.keys == 0
            assert partial in merges[token] if token in merges else (partial, start, end) == (-1, 0, position + count)
            covered[token : token + count] = end
        assert sorted(partial for parts in merges.values() for partial in parts) == list(range(plan.partials))
    assert (covered > np.concatenate([np.arange(start, start + count) for start, count in shapes])).all()


@given(st.lists(lengths, max_size=64), st.sampled_from([HeadShape(32, 8, 128), HeadShape(8, 1, 64), LATENT]), lengths)
def test_any_decode_step_fits_its_graphs_tables(starts, heads, window):
    planner = AttentionPlanner(H100, heads, False, window)
    sequences = np.array(
        [(batch_slot, 1, start, batch_slot) for batch_slot, start in enumerate(starts)], np.int64
    ).reshape(-1, 4)
    size = max(len(starts), 1)
    plan, empty = (planner.plan_padded(members, members[:, 2] + 1, size) for members in (sequences, sequences[:0]))
    assert (plan.splits.shape, plan.merges.shape) == (empty.splits.shape, empty.merges.shape)
    assert plan.splits[:, 6].max() < empty.partials


@given(lengths, st.integers(1, 200), st.integers(1, 5000))
def test_a_sliding_window_costs_the_same_however_long_the_text(start, count, window):
    (plan,) = AttentionPlanner(H100, HEADS, False, window).plan(np.array([(0, count, start, 0)]))
    walked = np.bincount(plan.splits[:, 0], plan.splits[:, 5] - plan.splits[:, 4])
    assert walked.max() < window + plan.tile.tokens + plan.tile.keys
