"""Fused MoE kernels. Their launch shapes depend only on the token count, so a CUDA graph can capture them.

A *pair* is a token and one of its top-k experts. Routing builds each expert's list of pairs on the device, and each
program of the grouped matmul finds its expert and tile from the lists' lengths. The order within a list is not
deterministic, which is harmless because no row affects another.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.cuda.device import GpuSpec
from headrace.backends.cuda.kernels.quantized_matmul import WeightSlab, multiply_tile, scheme_arguments, tile_for
from headrace.backends.ops import MoeRouting
from headrace.backends.quantized import Scheme
from headrace.utils.integers import ceil_div

ADDRESS_COLUMNS = tl.constexpr(7)  # int64 addresses per expert: its `WeightSlab`'s tensors, then its bias


class ExpertAssignment(NamedTuple):
    """The result of routing. A pair is numbered `token * top_k + choice`."""

    lengths: torch.Tensor  # [experts]: the number of pairs in each expert's list
    lists: torch.Tensor  # [experts, tokens]: each expert's pairs
    weights: torch.Tensor  # [tokens, top_k]: each pair's routing weight


class ExpertWeights(NamedTuple):
    """One slab of every expert's up or down matrix. The first expert's tensors give the kernel its pointer types."""

    addresses: torch.Tensor
    first: WeightSlab
    scheme: Scheme | None
    first_bias: torch.Tensor | None


@triton.jit
def _best_groups(biased_scores, present, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr):
    """Returns whether each group is kept, ranking groups by the sum of their two best scores."""
    members, groups = tl.arange(0, biased_scores.shape[1])[None, :], tl.arange(0, biased_scores.shape[0])
    sums = tl.max(biased_scores, 1)
    if GROUP_SIZE > 1:
        best = tl.min(tl.where(present & (biased_scores == sums[:, None]), members, GROUP_SIZE), 1)
        sums += tl.max(tl.where(members == best[:, None], -float("inf"), biased_scores), 1)
    # `ahead[i, j]` is whether group j ranks before group i.
    ahead = (sums[None, :] > sums[:, None]) | (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum((ahead & (groups[None, :] < GROUPS)).to(tl.int32), 1) < KEPT_GROUPS


@triton.jit(do_not_specialize=["count"])
def _route(
    lengths, lists, weights, logits, bias, expert_scales, num_valid, count, scale,
    GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr, GROUP_SIZE_BLOCK: tl.constexpr, TOP_K_BLOCK: tl.constexpr,
):  # fmt: skip
    """Selects one token's experts, and appends its pairs to their lists. Scores are `[groups, experts of a group]`."""
    token = tl.program_id(0)
    # Padding rows are not routed, because the matmul would then read the weights of experts that no real token chose.
    if token >= tl.load(num_valid):
        return
    groups, members = tl.arange(0, GROUPS_BLOCK)[:, None], tl.arange(0, GROUP_SIZE_BLOCK)[None, :]
    experts, present = groups * GROUP_SIZE + members, (groups < GROUPS) & (members < GROUP_SIZE)
    scores = tl.load(logits + token.to(tl.int64) * (GROUPS * GROUP_SIZE) + experts, present, -float("inf"))
    # This is NaN if any logit is NaN, and otherwise 0. Experts are chosen as if NaN logits were 0, so that their
    # indexes are valid. Adding this to the routing weights at the end passes the NaN on to the token's output.
    nan_if_broken = tl.sum(tl.where(scores == scores, 0.0, scores))
    scores = tl.where(scores == scores, scores, 0.0)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = 1 / (1 + tl.exp(-scores))
    biased_scores = scores
    if bias is not None:
        biased_scores += tl.load(bias + experts, present, 0.0)
    # An infinite logit makes a score NaN. Such scores, and the padding, rank last.
    biased_scores = tl.where(present & (biased_scores > -float("inf")), biased_scores, -float("inf"))
    if KEPT_GROUPS < GROUPS:
        biased_scores = tl.where(
            _best_groups(biased_scores, present, GROUPS, KEPT_GROUPS, GROUP_SIZE)[:, None], biased_scores, -float("inf")
        )

    choices = tl.arange(0, TOP_K_BLOCK)
    chosen, top_k_weights = tl.full((TOP_K_BLOCK,), 0, tl.int32), tl.full((TOP_K_BLOCK,), 0.0, tl.float32)
    for choice in range(TOP_K):
        best = tl.min(tl.where(present & (biased_scores == tl.max(biased_scores)), experts, GROUPS * GROUP_SIZE))
        taken = present & (experts == best)
        chosen = tl.where(choices == choice, best, chosen)
        top_k_weights = tl.where(choices == choice, tl.sum(tl.where(taken, scores, 0.0)), top_k_weights)
        present, biased_scores = present & ~taken, tl.where(taken, -float("inf"), biased_scores)
    if RENORMALIZE:
        top_k_weights /= tl.sum(top_k_weights) + 1e-20
    if expert_scales is not None:
        top_k_weights *= tl.load(expert_scales + chosen)
    pairs, inside = token * TOP_K + choices, choices < TOP_K
    tl.store(weights + pairs, top_k_weights * scale + nan_if_broken, inside)
    list_indexes = tl.atomic_add(lengths + chosen, 1, inside, sem="relaxed")
    tl.store(lists + chosen.to(tl.int64) * count + list_indexes, pairs, inside)


def route(
    logits: torch.Tensor,
    num_valid: torch.Tensor,
    routing: MoeRouting,
    bias: torch.Tensor | None,
    expert_scales: torch.Tensor | None,
) -> ExpertAssignment:
    """Chooses each token's experts. `num_valid[0]` is the number of rows that are not padding."""
    count, experts = logits.shape
    lengths = logits.new_zeros(experts, dtype=torch.int32)
    assignment = ExpertAssignment(
        lengths, lengths.new_empty((experts, count)), logits.new_empty((count, routing.top_k))
    )
    members = experts // routing.num_groups
    _route[(count,)](
        *assignment, logits, bias, expert_scales, num_valid, count, float(routing.scale),
        routing.num_groups, routing.top_k_groups, members, routing.top_k, routing.scoring == "softmax",
        routing.renormalize,
        *map(triton.next_power_of_2, (routing.num_groups, members, routing.top_k)), num_warps=1,
    )  # fmt: skip
    return assignment


@triton.jit
def _pointer(address, like):
    """Loads an address from a table, as an aligned pointer of the same type as `like`."""
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit(do_not_specialize=["count"])
def _multiply_experts(
    out, x, lengths, lists, addresses, values, highs, scales, offsets, factors, signs, bias, count,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, OUT_FEATURES: tl.constexpr, IN_FEATURES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    codebook, BITS: tl.constexpr, QUANT_BLOCK: tl.constexpr, CODE: tl.constexpr, FACTOR: tl.constexpr,
    SUPERBLOCK: tl.constexpr,
):  # fmt: skip
    """The grouped matmul: multiplies a tile of one expert's pairs by `BLOCK_N` outputs of that expert's matrix.

    The experts' tiles are numbered consecutively, and a program finds its expert from their cumulative counts. The grid
    is sized for the worst case, so programs past the last tile return at once. The slab starts at column `FIRST` of
    `out`, which has `WIDTH` columns.
    """
    COLUMNS: tl.constexpr = (OUT_FEATURES + BLOCK_N - 1) // BLOCK_N
    tile, experts = tl.program_id(0) // COLUMNS, tl.arange(0, EXPERTS_BLOCK)
    tiles = (tl.load(lengths + experts, experts < EXPERTS, 0) + BLOCK_M - 1) // BLOCK_M
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    list_indexes = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    valid = list_indexes < tl.load(lengths + expert)
    pairs = tl.load(lists + expert.to(tl.int64) * count + list_indexes, valid, 0)
    addresses += expert * ADDRESS_COLUMNS
    values = _pointer(addresses, values)
    if highs is not None:
        highs = _pointer(addresses + 1, highs)
    if scales is not None:
        scales = _pointer(addresses + 2, scales)
    if offsets is not None:
        offsets = _pointer(addresses + 3, offsets)
    if factors is not None:
        factors = _pointer(addresses + 4, factors)
    if signs is not None:
        signs = _pointer(addresses + 5, signs)
    if bias is not None:
        bias = _pointer(addresses + 6, bias) + FIRST
    multiply_tile(
        out + pairs.to(tl.int64) * WIDTH + FIRST, x + (pairs // PAIRS_PER_ROW).to(tl.int64) * IN_FEATURES, valid,
        values, highs, scales, offsets, factors, signs, codebook, bias, tl.program_id(0) % COLUMNS * BLOCK_N,
        OUT_FEATURES, IN_FEATURES, BLOCK_N, BLOCK_K, BITS, QUANT_BLOCK, CODE, FACTOR, SUPERBLOCK,
    )  # fmt: skip


def multiply_experts(
    spec: GpuSpec, x: torch.Tensor, assignment: ExpertAssignment, slabs: Sequence[ExpertWeights]
) -> torch.Tensor:
    """Returns a row for each pair, with the slabs' outputs side by side. `x` has a row for each token or each pair."""
    count, top_k = assignment.weights.shape
    experts, pairs = len(assignment.lengths), count * top_k
    out, first = x.new_empty((pairs, sum(len(slab.first.values) for slab in slabs))), 0
    for slab in slabs:
        outputs = len(slab.first.values)
        tile = tile_for(spec, triton.next_power_of_2(count) * top_k // experts, x, slab.scheme)
        max_tiles = min(pairs, pairs // tile.rows + experts)
        _multiply_experts[(max_tiles * ceil_div(outputs, tile.outputs),)](
            out, x, assignment.lengths, assignment.lists, slab.addresses, *slab.first, slab.first_bias, count,
            experts, triton.next_power_of_2(experts), pairs // len(x), out.shape[1], first, outputs, x.shape[1],
            tile.rows, tile.outputs, tile.block_k, *scheme_arguments(slab.scheme, x.device),
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        first += outputs
    return out


@triton.jit
def _combine(residual, results, weights, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    sums = tl.load(residual + token * WIDTH + columns, inside)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        sums += tl.load(results + pair * WIDTH + columns, inside).to(tl.float32) * tl.load(weights + pair)
    tl.store(residual + token * WIDTH + columns, sums, inside)


def combine(residual: torch.Tensor, results: torch.Tensor, assignment: ExpertAssignment) -> None:
    """Adds each token's weighted expert outputs to its row of `residual`, best expert first."""
    (count, width), block = residual.shape, 1024
    _combine[count, ceil_div(width, block)](
        residual, results, assignment.weights, assignment.weights.shape[1], width, block
    )
