"""Attention at sizes that a whole pass would take too long to reach."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.backend import Batch
from headrace.backends.cuda.device import Chip
from headrace.backends.cuda.kernels import attention, rope
from headrace.backends.cuda.layout import AdapterLimits, Layout
from headrace.backends.cuda.tiling import Tiling
from headrace.backends.ops import Heads
from headrace.core.step import PAGE_TOKENS, pages_for
from tests.backends.cuda.rig import device

H100 = Chip("H100", 132, 227 << 10)
HEADS = Heads(3, 1, 24)


def tables_for(segments, page_tables, place, deterministic=False):
    """`segments` holds `(start, count)` for each row."""
    starts, counts = np.array(segments, np.int32).T
    bounds, rows = np.cumsum([0, *counts], dtype=np.int32), np.arange(len(segments), dtype=np.int32)
    batch = Batch(np.zeros(bounds[-1], np.int32), bounds, starts, rows, page_tables[None], [])
    layout = Layout(
        batch, Tiling(Chip("", 132, device().chip.shared_bytes), HEADS, deterministic), 0, AdapterLimits(0, 0)
    )
    return layout.unpack(torch.from_numpy(layout.packed()).to(place), HEADS)


@pytest.mark.parametrize(
    ("segments", "partials"),
    [
        ([(127, 1), (128, 1), (700, 1)], 2 + 6),
        ([(1020, 9)], 2),  # the first rows see no key of the second piece
        pytest.param([(4300, 1), (2100, 50)], 34 + 2 * 3, marks=pytest.mark.slow),
    ],
)
def test_split_keys_merge_to_the_plain_result(segments, partials):
    place, random = device().place, torch.Generator().manual_seed(0)
    width = pages_for(max(map(sum, segments)))
    page_tables = torch.randperm(len(segments) * width, generator=random).view(-1, width).int()
    pool = torch.full((2, page_tables.numel(), 1, PAGE_TOKENS, HEADS.size), np.nan).half()
    queries, expected = [], []
    for row, (start, count) in enumerate(segments):
        at = torch.arange(start + count)
        keys, values = sequence = torch.randn((2, len(at), HEADS.size), generator=random).half()
        pool[:, page_tables[row, at // PAGE_TOKENS], 0, at % PAGE_TOKENS] = sequence
        queries.append(torch.randn((count, HEADS.query, HEADS.size), generator=random).half())
        scores = (queries[-1].double() @ keys.double().T * 0.5).masked_fill(at > at[start:, None, None], -np.inf)
        expected.append(scores.softmax(-1) @ values.double())

    queries, pool = torch.cat(queries).flatten(1).to(place), pool.to(place).unbind()
    out, work = torch.full_like(queries, np.nan), tables_for(segments, page_tables.numpy(), place).attention
    for part in work:
        attention.attend(out, queries, pool, page_tables.to(place), part, HEADS, 0.5)
    assert sum(len(part.partials) for part in work) == partials
    torch.testing.assert_close(out.cpu().double(), torch.cat(expected).flatten(1), rtol=0, atol=3e-3)


def test_a_page_past_two_billion_values_is_written_and_read():
    place, page = device().place, 2**31 // (PAGE_TOKENS * HEADS.size) + 2
    # Only the last page is ever touched, so the rest takes no host memory.
    both = torch.empty((page + 2, 1, PAGE_TOKENS, HEADS.size), dtype=torch.half, device=place)
    pool, page_tables = (both[:-1], both[1:]), np.array([[page]], np.int32)
    tables = tables_for([(0, 1)], page_tables, place)
    qkv = torch.arange(5 * HEADS.size, dtype=torch.half, device=place)[None] / 64
    turns = rope.turns_for(tables.tokens, torch.ones(HEADS.size // 2, device=place), 1)
    queries = rope.rope_store(qkv, tables.tokens, turns, pool, HEADS, (None, 0.0), (None, 0.0))
    out = torch.empty_like(queries)
    attention.attend(out, queries, pool, torch.from_numpy(page_tables).to(place), *tables.attention, HEADS, 1)
    torch.testing.assert_close(out[0], qkv[0, -HEADS.size :].repeat(3))


lengths = st.integers(0, 300) | st.integers(0, 131_072)


@given(st.lists(st.tuples(lengths, st.just(1) | st.integers(1, 200)), min_size=1, max_size=20), st.booleans())
def test_pieces_cover_each_tokens_keys_once(shapes, deterministic):
    firsts = np.cumsum([0] + [count for _, count in shapes])
    segments = np.array([(firsts[row], count, start, row) for row, (start, count) in enumerate(shapes)])
    covered = np.zeros(firsts[-1], int)
    for plan in Tiling(H100, Heads(28, 4, 128), deterministic).plan(segments):
        merges = {token: range(first, first + parts) for token, _, first, parts in plan.merges.tolist()}
        for token, count, position, row, start, end, partial, _ in sorted(plan.pieces.tolist()):
            assert position - shapes[row][0] == token - firsts[row] and token + count <= firsts[row + 1]
            assert (covered[token : token + count] == start).all() and start % plan.tile.keys == 0
            assert partial in merges[token] if token in merges else (partial, start, end) == (-1, 0, position + count)
            covered[token : token + count] = end
        assert sorted(partial for parts in merges.values() for partial in parts) == list(range(plan.partials))
    assert (covered > np.concatenate([np.arange(start, start + count) for start, count in shapes])).all()


@given(st.lists(lengths, max_size=64), st.sampled_from([Heads(32, 8, 128), Heads(8, 1, 64)]))
def test_any_decode_step_fits_its_graphs_tables(starts, heads):
    tiling = Tiling(H100, heads, deterministic=False)
    segments = np.array([(row, 1, start, row) for row, start in enumerate(starts)], np.int64).reshape(-1, 4)
    plan, empty = (tiling.plan_padded(members, max(len(starts), 1)) for members in (segments, segments[:0]))
    assert (plan.pieces.shape, plan.merges.shape) == (empty.pieces.shape, empty.merges.shape)
    assert plan.pieces[:, 6].max() < empty.partials
