"""A mixture of experts, in launches whose shapes depend on the number of tokens alone, so that a graph can hold them.

A *pair* is a token and one of its choices. Routing lists each expert's pairs on the device, and a program of the
matmul finds its tile of one list from their lengths. A list's order is left to chance, since no row affects another.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.device import Chip
from headrace.backends.cuda.kernels.quantized_matmul import Band, coding, multiply_tile, tile_for
from headrace.backends.ops import MoeRouting
from headrace.backends.quantized import Scheme

ADDRESS_COLUMNS = tl.constexpr(5)  # for each expert, in int64: those of its `Band`, then its bias's


class Routes(NamedTuple):
    lengths: torch.Tensor  # of each expert's list
    lists: torch.Tensor  # [experts, tokens], of `token * chosen + choice`
    weights: torch.Tensor  # [tokens, chosen]


class Stack(NamedTuple):
    """One matrix of every expert. The first's tensors show the kernel their types."""

    addresses: torch.Tensor
    first: Band
    scheme: Scheme | None
    first_bias: torch.Tensor | None


@triton.jit
def _best_groups(merits, present, GROUPS: tl.constexpr, KEPT: tl.constexpr, MEMBERS: tl.constexpr):
    members, groups = tl.arange(0, merits.shape[1])[None, :], tl.arange(0, merits.shape[0])
    sums = tl.max(merits, 1)
    if MEMBERS > 1:
        best = tl.min(tl.where(present & (merits == sums[:, None]), members, MEMBERS), 1)
        sums += tl.max(tl.where(members == best[:, None], -float("inf"), merits), 1)
    ahead = (sums[None, :] > sums[:, None]) | (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum((ahead & (groups[None, :] < GROUPS)).to(tl.int32), 1) < KEPT


@triton.jit(do_not_specialize=["count"])
def _route(
    lengths, lists, weights, logits, bias, live, count, scale,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, MEMBERS: tl.constexpr, CHOSEN: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr, MEMBERS_BLOCK: tl.constexpr, CHOSEN_BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    if token >= tl.load(live):  # padding would have more experts read
        return
    groups, members = tl.arange(0, GROUPS_BLOCK)[:, None], tl.arange(0, MEMBERS_BLOCK)[None, :]
    experts, present = groups * MEMBERS + members, (groups < GROUPS) & (members < MEMBERS)
    scores = tl.load(logits + token.to(tl.int64) * (GROUPS * MEMBERS) + experts, present, -float("inf"))
    poison = tl.sum(tl.where(scores == scores, 0.0, scores))
    scores = tl.where(scores == scores, scores, 0.0)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = 1 / (1 + tl.exp(-scores))
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, present, 0.0)
    merits = tl.where(present & (merits > -float("inf")), merits, -float("inf"))  # an infinite logit gives NaN
    if KEPT < GROUPS:
        merits = tl.where(_best_groups(merits, present, GROUPS, KEPT, MEMBERS)[:, None], merits, -float("inf"))

    choices = tl.arange(0, CHOSEN_BLOCK)
    chosen, shares = tl.full((CHOSEN_BLOCK,), 0, tl.int32), tl.full((CHOSEN_BLOCK,), 0.0, tl.float32)
    for choice in range(CHOSEN):
        best = tl.min(tl.where(present & (merits == tl.max(merits)), experts, GROUPS * MEMBERS))
        taken = present & (experts == best)
        chosen = tl.where(choices == choice, best, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(taken, scores, 0.0)), shares)
        present, merits = present & ~taken, tl.where(taken, -float("inf"), merits)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    pairs, inside = token * CHOSEN + choices, choices < CHOSEN
    tl.store(weights + pairs, shares * scale + poison, inside)
    places = tl.atomic_add(lengths + chosen, 1, inside, sem="relaxed")
    tl.store(lists + chosen.to(tl.int64) * count + places, pairs, inside)


def route(logits: torch.Tensor, live: torch.Tensor, routing: MoeRouting, bias: torch.Tensor | None) -> Routes:
    """`live` begins with the number of rows that are not padding."""
    count, experts = logits.shape
    lengths = logits.new_zeros(experts, dtype=torch.int32)
    routes = Routes(lengths, lengths.new_empty((experts, count)), logits.new_empty((count, routing.chosen)))
    members = experts // routing.groups
    _route[(count,)](
        *routes, logits, bias, live, count, float(routing.scale),
        routing.groups, routing.kept_groups, members, routing.chosen, routing.scoring == "softmax", routing.renormalize,
        *map(triton.next_power_of_2, (routing.groups, members, routing.chosen)), num_warps=1,
    )  # fmt: skip
    return routes


@triton.jit
def _pointer(address, like):
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit(do_not_specialize=["count"])
def _multiply_experts(
    out, x, lengths, lists, addresses, values, highs, scales, offsets, bias, count,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    BITS: tl.constexpr, BLOCK: tl.constexpr, CODE: tl.constexpr,
):  # fmt: skip
    COLUMNS: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile, experts = tl.program_id(0) // COLUMNS, tl.arange(0, EXPERTS_BLOCK)
    tiles = (tl.load(lengths + experts, experts < EXPERTS, 0) + TILE_ROWS - 1) // TILE_ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    wanted = places < tl.load(lengths + expert)
    pairs = tl.load(lists + expert.to(tl.int64) * count + places, wanted, 0)
    addresses += expert * ADDRESS_COLUMNS
    values = _pointer(addresses, values)
    if highs is not None:
        highs = _pointer(addresses + 1, highs)
    if scales is not None:
        scales = _pointer(addresses + 2, scales)
    if offsets is not None:
        offsets = _pointer(addresses + 3, offsets)
    if bias is not None:
        bias = _pointer(addresses + 4, bias)
    multiply_tile(
        out + pairs.to(tl.int64) * OUTPUTS, x + (pairs // PAIRS_PER_ROW).to(tl.int64) * INPUTS, wanted,
        values, highs, scales, offsets, bias,
        tl.program_id(0) % COLUMNS * TILE_OUTPUTS, OUTPUTS, INPUTS, TILE_OUTPUTS, STEP, BITS, BLOCK, CODE,
    )  # fmt: skip


def multiply_experts(chip: Chip, x: torch.Tensor, routes: Routes, stack: Stack) -> torch.Tensor:
    """A row for each pair. `x` has one for each token or for each pair."""
    (count, chosen), experts, outputs = routes.weights.shape, len(routes.lengths), len(stack.first.values)
    pairs = count * chosen
    tile = tile_for(chip, triton.next_power_of_2(count) * chosen // experts, x, stack.scheme)
    most_tiles = min(pairs, pairs // tile.rows + experts)
    out = x.new_empty((pairs, outputs))
    _multiply_experts[(most_tiles * -(-outputs // tile.outputs),)](
        out, x, routes.lengths, routes.lists, stack.addresses, *stack.first, stack.first_bias, count,
        experts, triton.next_power_of_2(experts), pairs // len(x), outputs, x.shape[1],
        tile.rows, tile.outputs, tile.step, *coding(stack.scheme), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit
def _combine(stream, results, weights, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    sums = tl.load(stream + token * WIDTH + columns, inside)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        sums += tl.load(results + pair * WIDTH + columns, inside).to(tl.float32) * tl.load(weights + pair)
    tl.store(stream + token * WIDTH + columns, sums, inside)


def combine(stream: torch.Tensor, results: torch.Tensor, routes: Routes) -> None:
    """Add each token's weighted results to its row of `stream`, best expert first."""
    (count, width), block = stream.shape, 1024
    _combine[count, -(-width // block)](stream, results, routes.weights, routes.weights.shape[1], width, block)
