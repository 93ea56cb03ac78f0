"""Attention at sizes that a whole pass would take too long to reach."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.backend import AnswerWindows, Batch
from headrace.backends.cuda.device import Chip
from headrace.backends.cuda.kernels import attention, rope
from headrace.backends.cuda.layout import NO_ADAPTERS, Layout, Pool
from headrace.backends.cuda.tiling import Tiling
from headrace.backends.ops import Heads
from headrace.core.step import PAGE_TOKENS, pages_for
from tests.backends.cuda.rig import device

H100 = Chip("H100", 132, 227 << 10)
HEADS = Heads(3, 1, 24)


@dataclass(frozen=True)
class Case:
    heads: Heads = HEADS
    window: int = 0
    cap: float | None = None
    sinks: bool = False
    two_way: bool = False
    block: int = 1
    prompt: int = 0  # which the window does not hide


def tables_for(sequences, page_tables, place, case, deterministic=False):
    """`sequences` holds `(start, count)` for each row."""
    starts, counts = np.array(sequences, np.int32).T
    bounds, rows = np.cumsum([0, *counts], dtype=np.int32), np.arange(len(sequences), dtype=np.int32)
    batch = Batch(np.zeros(bounds[-1], np.int32), bounds, starts, rows, page_tables[None], [])
    batch.answers = AnswerWindows(case.window, np.full_like(rows, case.prompt)) if case.prompt else None
    chip = Chip("", 132, device().chip.shared_bytes)
    tiling = Tiling(chip, case.heads, deterministic, case.window, case.two_way, case.block, bool(case.prompt))
    layout = Layout(batch, [Pool(tiling, 0)], NO_ADAPTERS)
    return layout.unpack(torch.from_numpy(layout.packed()).to(place), case.heads)


def attended(case, sequences, deterministic=False):
    """The result, the plain one, and the number of partial results. A slot that no token sees holds NaN.

    Every row holds the same sequence, on pages of its own.
    """
    place, random, heads = device().place, torch.Generator().manual_seed(0), case.heads
    sinks = torch.randn(heads.query, generator=random) + 5 if case.sinks else None
    sequence = torch.randn((4400, 2 + heads.query, heads.size), generator=random).half()
    width, size = pages_for(max(map(sum, sequences))), heads.value_size
    page_tables = torch.randperm(len(sequences) * width, generator=random).view(-1, width).int()
    pool = torch.full((2, page_tables.numel(), 1, PAGE_TOKENS, heads.size), np.nan).half()
    queries, expected = [], []
    for row, (start, count) in enumerate(sequences):
        at = torch.arange(start + count)
        at = at[(at > start - (case.window or 2**31)) | (at < case.prompt)]
        pool[:, page_tables[row, at // PAGE_TOKENS], 0, at % PAGE_TOKENS] = sequence[at, :2].transpose(0, 1)
        keys, values = sequence[at, 0].double(), sequence[at, 0 if heads.latent else 1, :size].double()
        queries.append(sequence[start : start + count, 2:])
        scores = queries[-1].double() @ keys.T * 0.5
        if case.cap:
            scores = (scores / case.cap).tanh() * case.cap
        ages = torch.arange(start, start + count)[:, None, None] // case.block - at // case.block
        powers = scores.exp() * (case.two_way | (ages >= 0) & ((ages < (case.window or 2**31)) | (at < case.prompt)))
        expected.append(powers @ values / (powers.sum(-1) + (sinks.exp() if case.sinks else 0))[..., None])

    queries, pool = torch.cat(queries).flatten(1).to(place), pool.to(place).unbind()
    out = queries.new_full((len(queries), heads.query * size), np.nan)
    (work,) = tables_for(sequences, page_tables.numpy(), place, case, deterministic).attention
    for part in work:
        extras = case.cap, sinks.to(place) if case.sinks else None
        attention.attend(out, queries, pool, page_tables.to(place), part, heads, 0.5, *extras)
    return out.cpu().double(), torch.cat(expected).flatten(1), sum(len(part.partials) for part in work)


LATENT = Heads(20, 1, 28, latent=20)  # in two tiles of ten


@pytest.mark.parametrize(
    ("case", "sequences", "partials"),
    [
        (Case(), [(127, 1), (128, 1), (700, 1)], 2 + 6),
        (Case(), [(1020, 9)], 2),  # the first rows see no key of the second piece
        pytest.param(Case(), [(4300, 1), (2100, 50)], 34 + 2 * 3, marks=pytest.mark.slow),
        (Case(window=1), [(0, 3), (4000, 1)], 2),
        (Case(window=200, cap=3.0, sinks=True), [(4000, 1), (5, 1), (300, 45)], 2 + 1),
        pytest.param(Case(window=1030, sinks=True), [(3000, 50)], 2 * 2, marks=pytest.mark.slow),
        (Case(window=20, prompt=150), [(600, 1), (140, 45), (1100, 3), (70, 1)], 5 + 2),
        (Case(two_way=True), [(0, 50), (1020, 9), (3, 1)], 2 + 1),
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
    place, page = device().place, 2**31 // (PAGE_TOKENS * HEADS.size) + 2
    # Only the last page is ever touched, so the rest takes no host memory.
    both = torch.empty((page + 2, 1, PAGE_TOKENS, HEADS.size), dtype=torch.half, device=place)
    pool, page_tables = (both[:-1], both[1:]), np.array([[page]], np.int32)
    tables = tables_for([(0, 1)], page_tables, place, Case())
    qkv = torch.arange(5 * HEADS.size, dtype=torch.half, device=place)[None] / 64
    turns = rope.turns_for(tables.tokens, rope.Rotation(torch.ones(HEADS.size // 2, device=place), 1))
    queries = rope.rope_store(qkv, tables.tokens, turns, pool, 0, HEADS, (None, 0.0), (None, 0.0))
    out = torch.empty_like(queries)
    attention.attend(out, queries, pool, torch.from_numpy(page_tables).to(place), *tables.attention[0], HEADS, 1)
    torch.testing.assert_close(out[0], qkv[0, -HEADS.size :].repeat(3))


lengths = st.integers(0, 300) | st.integers(0, 131_072)


@given(st.lists(st.tuples(lengths, st.just(1) | st.integers(1, 200)), min_size=1, max_size=20), st.booleans())
def test_pieces_cover_each_tokens_keys_once(shapes, deterministic):
    firsts = np.cumsum([0] + [count for _, count in shapes])
    sequences = np.array([(firsts[row], count, start, row) for row, (start, count) in enumerate(shapes)])
    covered = np.zeros(firsts[-1], int)
    for plan in Tiling(H100, Heads(28, 4, 128), deterministic).plan(sequences):
        merges = {token: range(first, first + parts) for token, _, first, parts in plan.merges.tolist()}
        for token, count, position, row, start, end, partial, _ in sorted(plan.pieces.tolist()):
            assert position - shapes[row][0] == token - firsts[row] and token + count <= firsts[row + 1]
            assert (covered[token : token + count] == start).all() and start % plan.tile.keys == 0
            assert partial in merges[token] if token in merges else (partial, start, end) == (-1, 0, position + count)
            covered[token : token + count] = end
        assert sorted(partial for parts in merges.values() for partial in parts) == list(range(plan.partials))
    assert (covered > np.concatenate([np.arange(start, start + count) for start, count in shapes])).all()


@given(st.lists(lengths, max_size=64), st.sampled_from([Heads(32, 8, 128), Heads(8, 1, 64), LATENT]), lengths)
def test_any_decode_step_fits_its_graphs_tables(starts, heads, window):
    tiling = Tiling(H100, heads, False, window)
    sequences = np.array([(row, 1, start, row) for row, start in enumerate(starts)], np.int64).reshape(-1, 4)
    size = max(len(starts), 1)
    plan, empty = (tiling.plan_padded(members, members[:, 2] + 1, size) for members in (sequences, sequences[:0]))
    assert (plan.pieces.shape, plan.merges.shape) == (empty.pieces.shape, empty.merges.shape)
    assert plan.pieces[:, 6].max() < empty.partials


@given(lengths, st.integers(1, 200), st.integers(1, 5000))
def test_a_window_costs_the_same_however_long_the_text(start, count, window):
    (plan,) = Tiling(H100, HEADS, False, window).plan(np.array([(0, count, start, 0)]))
    walked = np.bincount(plan.pieces[:, 0], plan.pieces[:, 5] - plan.pieces[:, 4])
    assert walked.max() < window + plan.tile.tokens + plan.tile.keys
