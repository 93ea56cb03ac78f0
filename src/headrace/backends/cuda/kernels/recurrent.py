"""The recurrent layers: a short convolution, a gated delta net or Mamba2. `Ops` defines what they compute.

A layer takes four launches. `_gather` builds each sequence's float32 *history*: a row for each token of its convolution
window, of its replayed drafts and of the step. `_convolve` reads only that history, so it can overwrite the windows and
the draft records without a race. `_scan` keeps a tile of a matrix in registers through all of a sequence's tokens, and
`_gated_norm` writes the outputs. All take their work from tables on the device, so a CUDA graph can replay them.

A history row, like a draft record's, holds the convolution's inputs, each head's decay, and each head's rate (beta or
dt). A group's state is its window, [conv_kernel - 1, query | key | values], and then its matrices, [heads, value_size,
key_size]. An *offset* counts a sequence's tokens since its source state, replayed ones first.
"""

from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl

from headrace.backends.ops import L2_NORM_EPS, StateShape
from headrace.backends.recurrent import ConvColumns
from headrace.utils.integers import ceil_div

# The columns of the sequence table: the history row of offset 0, the index of the sequence's first token in the step,
# its number of replayed tokens, the offset of its first draft token, its source slot, its batch slot, and its range of
# the store table.
FIRST_ROW, FIRST_TOKEN, REPLAYED, FIRST_DRAFT, SOURCE, BATCH_SLOT, FIRST_STORE, END_STORE = map(tl.constexpr, range(8))
SEQUENCE_COLUMNS = tl.constexpr(8)
EPS = tl.constexpr(L2_NORM_EPS)

_CONV_TILE: Final = 1024  # about how many channels a program of `_gather` or `_convolve` takes
_SCAN_TILE: Final = 1024  # about how many elements of a matrix the one warp of a `_scan` program holds


class RecurrentTables(NamedTuple):
    token_sequences: torch.Tensor  # each token's row of `sequences`, or -1 for a padding token
    sequences: torch.Tensor
    # Rows of an offset and the slot that receives the state there, or `NO_STATE`. A sequence's last one is at its end,
    # and a padding sequence has none.
    stores: torch.Tensor
    history_rows: int


class LayerPool(NamedTuple):
    states: torch.Tensor  # [slots, groups, floats of a group]
    drafts: torch.Tensor  # [batch slots, draft tokens, draft_floats]


class LayerWeights(NamedTuple):
    conv: torch.Tensor
    conv_bias: torch.Tensor | None
    a_log: torch.Tensor | None = None
    dt_bias: torch.Tensor | None = None
    norm: torch.Tensor | None = None
    eps: float = 0.0
    skip: torch.Tensor | None = None
    dt_limits: tuple[float, float] = (0.0, float("inf"))


class _Sizes(NamedTuple):
    """A `StateShape` and what follows from it, in a form that Triton accepts as one constant."""

    kind: tl.constexpr
    groups: tl.constexpr
    heads: tl.constexpr
    heads_per_group: tl.constexpr
    key_size: tl.constexpr
    value_size: tl.constexpr
    value_width: tl.constexpr
    channels: tl.constexpr
    window: tl.constexpr  # the tokens of a convolution window
    row: tl.constexpr  # the floats of a history row
    group_floats: tl.constexpr
    key_heads: tl.constexpr  # the number of query heads plus key heads
    query_channel: tl.constexpr
    key_channel: tl.constexpr
    value_channel: tl.constexpr

    @classmethod
    def of(cls, shape: StateShape) -> "_Sizes":
        values = (
            shape.kind,
            shape.groups,
            shape.heads,
            shape.heads // shape.groups,
            shape.key_size,
            shape.value_size,
            shape.value_width,
            shape.conv_channels,
            shape.conv_kernel - 1,
            shape.draft_floats,
            shape.state_floats // shape.groups,
            2 * shape.groups if shape.key_size else 0,
            *ConvColumns.of(shape),
        )
        return cls(*map(tl.constexpr, values))


@triton.jit
def _silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def _channel_tile(S: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the program's [HEADS, BLOCK] tile, which has a row for each of some query, key or value heads.

    The result is each row's index among those heads, each element's channel and its place in the first row of a slot's
    windows, and the mask of the elements that exist.
    """
    index = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    within = tl.arange(0, BLOCK)[None, :]
    side, head = index // S.groups, index - S.key_heads
    is_value = head >= 0
    group = tl.where(is_value, head // S.heads_per_group, index % S.groups)
    key_start = tl.where(side == 0, S.query_channel, S.key_channel) + group * S.key_size
    channel = tl.where(is_value, S.value_channel + head * S.value_size, key_start) + within
    in_group = tl.where(is_value, 2 * S.key_size + head % S.heads_per_group * S.value_size, side * S.key_size)
    inside = (head < S.heads) & (within < tl.where(is_value, S.value_size, S.key_size))
    return index, channel, group * S.group_floats + in_group + within, inside


@triton.jit
def _copy_row(target, source, index, channel, inside, S: tl.constexpr):
    """Copies the program's part of a row of a history or of a draft record."""
    tl.store(target + channel, tl.load(source + channel, inside), inside)
    if S.kind != "short_conv":
        head = index - S.key_heads
        at, is_head = S.channels + head + tl.arange(0, 2)[None, :] * S.heads, (head >= 0) & (head < S.heads)
        tl.store(target + at, tl.load(source + at, is_head), is_head)


@triton.jit
def _gather(
    history,
    x,
    ba,
    states,
    drafts,
    token_sequences,
    sequences,
    a_log,
    dt_bias,
    min_dt,
    max_dt,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    owner = tl.load(token_sequences + token)
    if owner < 0:
        return
    sequence = sequences + owner * SEQUENCE_COLUMNS
    index, channel, in_slot, inside = _channel_tile(S, HEADS, BLOCK)
    history += tl.load(sequence + FIRST_ROW).to(tl.int64) * S.row
    replayed, own = tl.load(sequence + REPLAYED), token - tl.load(sequence + FIRST_TOKEN)
    if own == 0:
        source = tl.load(sequence + SOURCE).to(tl.int64)
        for tap in tl.static_range(S.window):
            window = states + source * S.groups * S.group_floats + tap * (S.channels // S.groups)
            stored = tl.load(window + in_slot, inside & (source >= 0), 0)
            tl.store(history + (tap - S.window) * S.row + channel, stored, inside)
        record = drafts + tl.load(sequence + BATCH_SLOT).to(tl.int64) * MAX_DRAFTS * S.row
        for offset in range(replayed):
            _copy_row(history + offset * S.row, record + offset * S.row, index, channel, inside, S)
    row, inputs = history + (replayed + own) * S.row, x + token * WIDTH
    values = tl.load(inputs + (S.value_width if S.kind == "mamba2" else 0) + channel, inside).to(tl.float32)
    if S.kind == "short_conv":
        values *= tl.load(inputs + 2 * S.value_width + channel, inside).to(tl.float32)
    else:
        head = index - S.key_heads
        is_head = (head >= 0) & (head < S.heads)
        steps = inputs + S.value_width + S.channels if S.kind == "mamba2" else ba + (2 * token + 1) * S.heads
        biased = tl.load(steps + head, is_head).to(tl.float32) + tl.load(dt_bias + head, is_head)
        # The softplus adds log(1 + small), which needs its series where 1 + small would round most of `small` away.
        small = tl.exp(-tl.abs(biased))
        dt = tl.maximum(biased, 0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        dt = tl.where(dt < min_dt, min_dt, tl.where(dt > max_dt, max_dt, dt))
        rate = dt
        if S.kind == "gated_delta_net":
            rate = tl.sigmoid(tl.load(ba + 2 * token * S.heads + head, is_head).to(tl.float32))
        tl.store(row + S.channels + head, tl.exp(-tl.exp(tl.load(a_log + head, is_head)) * dt), is_head)
        tl.store(row + S.channels + S.heads + head, rate, is_head)
    tl.store(row + channel, values, inside)


@triton.jit
def _convolve(
    convolved,
    history,
    states,
    drafts,
    token_sequences,
    sequences,
    stores,
    weight,
    bias,
    S: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    owner = tl.load(token_sequences + token)
    if owner < 0:
        return
    sequence = sequences + owner * SEQUENCE_COLUMNS
    index, channel, in_slot, inside = _channel_tile(S, HEADS, BLOCK)
    first_row, own = tl.load(sequence + FIRST_ROW).to(tl.int64), token - tl.load(sequence + FIRST_TOKEN)
    history += first_row * S.row
    offset = tl.load(sequence + REPLAYED) + own
    # A sequence's first program also convolves the replayed tokens.
    for at in range(tl.where(own == 0, 0, offset), offset + 1):
        sums = tl.zeros((HEADS, BLOCK), tl.float32) if bias is None else tl.load(bias + channel, inside, 0)
        for tap in tl.static_range(S.window + 1):
            inputs = tl.load(history + (at + tap - S.window) * S.row + channel, inside, 0)
            sums += inputs * tl.load(weight + channel * (S.window + 1) + tap, inside, 0)
        if S.kind != "short_conv":
            sums = _silu(sums)
        if S.kind == "gated_delta_net":
            squares = (tl.sum(sums * sums, 1, keep_dims=True) + EPS) * tl.where(index < S.groups, S.key_size, 1)
            sums *= tl.where(index < S.key_heads, tl.rsqrt(squares), 1)
        tl.store(convolved + (first_row + at) * S.channels + channel, sums, inside)
    draft = offset - tl.load(sequence + FIRST_DRAFT)
    if draft >= 0:
        record = drafts + (tl.load(sequence + BATCH_SLOT).to(tl.int64) * MAX_DRAFTS + draft) * S.row
        _copy_row(record, history + offset * S.row, index, channel, inside, S)
    if own == 0:
        for store in range(tl.load(sequence + FIRST_STORE), tl.load(sequence + END_STORE)):
            end, slot = tl.load(stores + 2 * store).to(tl.int64), tl.load(stores + 2 * store + 1).to(tl.int64)
            if slot >= 0:
                for tap in tl.static_range(S.window):
                    window = states + slot * S.groups * S.group_floats + tap * (S.channels // S.groups)
                    stored = tl.load(history + (end + tap - S.window) * S.row + channel, inside)
                    tl.store(window + in_slot, stored, inside)


@triton.jit
def _scan(
    convolved, history, states, sequences, stores, skip, S: tl.constexpr, VALUES: tl.constexpr, KEYS: tl.constexpr
):
    """Advances `VALUES` columns of one head's matrix, and replaces their convolved values with their outputs."""
    sequence, head = sequences + tl.program_id(1) * SEQUENCE_COLUMNS, tl.program_id(0) % S.heads
    group = head // S.heads_per_group
    values, keys = tl.program_id(0) // S.heads * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    is_value, is_key = values < S.value_size, keys < S.key_size
    matrices = group * S.group_floats + S.window * (S.channels // S.groups)
    in_slot = matrices + (head % S.heads_per_group * S.value_size + values) * S.key_size + keys
    source, first_row = tl.load(sequence + SOURCE).to(tl.int64), tl.load(sequence + FIRST_ROW).to(tl.int64)
    matrix = tl.load(states + source * S.groups * S.group_floats + in_slot, is_value & is_key & (source >= 0), 0)
    start = 0
    for store in range(tl.load(sequence + FIRST_STORE), tl.load(sequence + END_STORE)):
        end, slot = tl.load(stores + 2 * store), tl.load(stores + 2 * store + 1).to(tl.int64)
        for offset in tl.range(start, end, num_stages=3):
            row, scalars = convolved + (first_row + offset) * S.channels, history + (first_row + offset) * S.row
            query = tl.load(row + S.query_channel + group * S.key_size + keys, is_key, 0)
            key = tl.load(row + S.key_channel + group * S.key_size + keys, is_key, 0)
            at = row + S.value_channel + head * S.value_size + values
            value, rate = tl.load(at, is_value, 0), tl.load(scalars + S.channels + S.heads + head)
            matrix *= tl.load(scalars + S.channels + head)
            if S.kind == "mamba2":
                matrix += key * (value * rate)
                output = tl.sum(matrix * query, 1, keep_dims=True) + value * tl.load(skip + head)
            else:
                matrix += key * ((value - tl.sum(matrix * key, 1, keep_dims=True)) * rate)
                output = tl.sum(matrix * query, 1, keep_dims=True)
            tl.store(at, output, is_value)
        tl.store(states + slot * S.groups * S.group_floats + in_slot, matrix, is_value & is_key & (slot >= 0))
        start = end


@triton.jit
def _gated_norm(
    out,
    convolved,
    x,
    token_sequences,
    sequences,
    weight,
    eps,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Gates and normalizes `SPANS` spans of `SIZE` outputs each. A padding token's outputs are zero."""
    token = tl.program_id(0).to(tl.int64)
    owner = tl.load(token_sequences + token)
    sequence = sequences + tl.maximum(owner, 0) * SEQUENCE_COLUMNS
    row = token + tl.load(sequence + FIRST_ROW) + tl.load(sequence + REPLAYED) - tl.load(sequence + FIRST_TOKEN)
    within = tl.arange(0, BLOCK)[None, :]
    columns = (tl.program_id(1) * SPANS + tl.arange(0, SPANS)[:, None]) * SIZE + within
    inside = (within < SIZE) & (columns < S.value_width)
    values = tl.load(convolved + row * S.channels + S.value_channel + columns, inside & (owner >= 0), 0)
    gates = x + token * WIDTH + (0 if S.kind == "mamba2" else S.channels)
    gate = tl.load(gates + columns, inside & (owner >= 0), 0).to(tl.float32)
    if S.kind == "short_conv":
        values *= gate
    elif S.kind == "mamba2":
        values *= _silu(gate)
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * tl.load(weight + columns, inside)
    else:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * _silu(gate)
        values *= tl.load(weight + within, within < SIZE)
    tl.store(out + token * S.value_width + columns, values, inside)


def recurrent_layer(
    shape: StateShape,
    x: torch.Tensor,
    ba: torch.Tensor | None,
    weights: LayerWeights,
    pool: LayerPool,
    tables: RecurrentTables,
) -> torch.Tensor:
    """Runs a layer, and returns its outputs in the dtype of `x`. `ba` is a gated delta net's second input."""
    sizes, (tokens, width), max_drafts = _Sizes.of(shape), x.shape, pool.drafts.shape[1]
    history = x.new_empty((tables.history_rows, shape.draft_floats), dtype=torch.float32)
    convolved = history.new_empty((tables.history_rows, shape.conv_channels))
    owners = tables.token_sequences, tables.sequences

    block = triton.next_power_of_2(max(shape.key_size, shape.value_size))
    heads = max(1, _CONV_TILE // block)
    grid = tokens, ceil_div(sizes.key_heads.value + shape.heads, heads)
    decay = weights.a_log, weights.dt_bias, *map(float, weights.dt_limits)
    _gather[grid](history, x, ba, *pool, *owners, *decay, sizes, width, max_drafts, heads, block)
    conv = weights.conv, weights.conv_bias
    _convolve[grid](convolved, history, *pool, *owners, tables.stores, *conv, sizes, max_drafts, heads, block)

    if shape.key_size:
        keys = triton.next_power_of_2(shape.key_size)
        values = min(max(1, _SCAN_TILE // keys), triton.next_power_of_2(shape.value_size))
        _scan[shape.heads * ceil_div(shape.value_size, values), len(tables.sequences)](
            convolved, history, pool.states, tables.sequences, tables.stores, weights.skip, sizes, values, keys,
            num_warps=1,
        )  # fmt: skip

    out = x.new_empty((tokens, shape.value_width))
    size = shape.value_width // shape.groups if shape.kind == "mamba2" else shape.value_size
    block = triton.next_power_of_2(size)
    spans = max(1, _CONV_TILE // block)
    _gated_norm[tokens, ceil_div(shape.value_width // size, spans)](
        out, convolved, x, *owners, weights.norm, float(weights.eps), sizes, width, size, spans, block,
        num_warps=8 if block > 2048 else 4,
    )  # fmt: skip
    return out
