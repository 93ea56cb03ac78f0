"""A toy model with recurrent layers, and what every backend must do with its state."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import CacheGroup, KvShape, LogitsRequest
from headrace.backends.ops import CausalConv, DeltaNetWeights, Mamba2Weights, Norm, StateShape
from headrace.backends.recurrent import NO_STATE, RecurrentInputs
from headrace.backends.reference import ReferenceBackend
from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.sampling import LogprobOptions, Sampler
from tests.backends.cpu.rig import LIMITS, ONE_HEAD, POISON, Shape, make_batch, page_tables, prompt

SLOTS, MAX_DRAFTS = 12, 4
STATE_POOL = PoolSpec(0, CacheKind.RECURRENT, state_slots=SLOTS, max_draft_tokens=MAX_DRAFTS)
RECURRENT_LIMITS = replace(LIMITS, pools=(*LIMITS.pools, STATE_POOL))
SMALL_SHAPES = [
    StateShape("short_conv", 3, 3, 0, 7, 3),
    StateShape("gated_delta_net", 2, 4, 6, 5, 4),
    StateShape("mamba2", 2, 4, 5, 3, 4),
]


def shape_id(shape):
    return f"{shape.kind}-{shape.groups}x{shape.heads}x{shape.key_size}x{shape.value_size}x{shape.conv_kernel}"


def kv_shape(shape, layers):
    return KvShape((CacheGroup(CacheKind.FULL, (), ONE_HEAD), CacheGroup.recurrent(range(layers), shape)))


def mixer(ops, shape, layer, matrix, vector):
    """Returns a layer with its input projections. `matrix(outputs)` and `vector(size, low, high)` make its weights."""
    bias = vector(shape.conv_channels, -0.3, 0.3) if layer % 2 == 0 else None
    conv = CausalConv(vector(shape.conv_channels * shape.conv_kernel, -1, 1), bias)
    if shape.kind == "short_conv":
        bcx = matrix(3 * shape.value_width)
        return lambda context, x: ops.short_conv(context, ops.linear(x, bcx), layer, conv)
    decay = vector(shape.heads, -3, 1), vector(shape.heads, -2, 1)
    if shape.kind == "mamba2":
        norm, zxbcdt = (
            Norm(vector(shape.value_width, 0.5, 1.5), 1e-3),
            matrix(shape.value_width + shape.conv_channels + shape.heads),
        )
        weights = Mamba2Weights(conv, *decay, vector(shape.heads, -1, 1), norm, (0.1, 1.2))
        return lambda context, x: ops.mamba2(context, ops.linear(x, zxbcdt), layer, weights)
    qkvz, ba = matrix(shape.conv_channels + shape.value_width), matrix(2 * shape.heads)
    weights = DeltaNetWeights(conv, *decay, Norm(vector(shape.value_size, 0.5, 1.5), 1e-3))
    return lambda context, x: ops.gated_delta_net(context, ops.linear(x, qkvz), ops.linear(x, ba), layer, weights)


def recurrent_model(backend, shape, layers=2, dtype=np.float32):
    ops, rng, hidden = backend.ops, np.random.default_rng(0), Shape.hidden

    def weights(outputs, inputs=hidden):
        return rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(dtype)

    def matrix(outputs, inputs=hidden):
        return ops.matrix([weights(outputs, inputs)])

    def vector(size, low, high):
        return ops.vector(rng.uniform(low, high, size).astype(np.float32))

    embeddings = weights(Shape.vocabulary) * 6
    embeddings[POISON] = np.nan
    table, head, norm = ops.matrix([embeddings]), matrix(Shape.vocabulary), Norm(vector(hidden, 0.5, 1.5), 1e-5)
    mixers = [(mixer(ops, shape, layer, matrix, vector), matrix(hidden, shape.value_width)) for layer in range(layers)]

    def forward(context):
        x = ops.embed(context, table)
        for mix, out in mixers:
            x = ops.linear(mix(context, ops.rms_norm(x, norm)), out, residual=x)
        return ops.linear(ops.rms_norm(ops.select_logits_rows(context, x), norm), head)

    return backend.compile(forward, kv_shape(shape, layers), RECURRENT_LIMITS)


def launch(compiled, texts, inputs, batch_slots=None):
    """Starts a step, and returns a function that waits for the logprobs after each token of each text."""
    sequences = [(slot, 0, text) for slot, text in zip(batch_slots or range(len(texts)), texts, strict=True)]
    options, count = LogprobOptions(token_ids=tuple(range(Shape.vocabulary))), sum(map(len, texts))
    tables = np.concatenate([page_tables(), np.full_like(page_tables(), -7)])  # the recurrent group has no pages
    batch = make_batch(sequences, [LogitsRequest(index, Sampler(), options) for index in range(count)], tables)
    batch.group_inputs = {1: inputs} if inputs else {}
    pending = compiled.launch(batch)

    def wait():
        found = np.full((count, Shape.vocabulary), np.nan)
        for index, scores in pending.wait().logprobs.items():
            found[index] = scores.asked
        return np.split(found, batch.query_start_loc[1:-1])

    return wait


def run(compiled, text, source=NO_STATE, target=NO_STATE, replayed=0, drafts=0, checkpoints=()):
    """Runs one sequence. Each of its `checkpoints` is an offset and a slot."""
    inputs = RecurrentInputs.of([source], [target], [replayed], [drafts], [(0, *each) for each in checkpoints])
    return launch(compiled, [text], inputs)()[0]


def state(compiled, slot):
    return compiled.pools[1].read([slot], 0)


def assert_same(found, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found, expected)


def agrees_with_the_reference(backend, shape, length, tolerance, dtype=np.float32):
    def both_steps(compiled):
        return np.concatenate([run(compiled, prompt(length), target=1), run(compiled, prompt(2, seed=1), source=1)])

    found, expected = (both_steps(recurrent_model(each, shape, dtype=dtype)) for each in (backend, ReferenceBackend()))
    assert np.abs(found - expected).max() < tolerance


def any_split_and_batch_give_the_same_bits(compiled, length):
    text, other = prompt(length), prompt(3, seed=1)
    expected, expected_other = run(compiled, text, target=0), run(compiled, other)
    first = run(compiled, text[:1], target=1)
    _, second, beside = launch(
        compiled, [[POISON], text[1:3], other], RecurrentInputs.of([NO_STATE, 1, NO_STATE], [3, 2, 4])
    )()
    assert_same(np.concatenate([first, second, run(compiled, text[3:], 2, 2)]), expected)
    assert_same(beside, expected_other)
    assert_same(state(compiled, 2), state(compiled, 0))


def a_checkpoint_is_the_state_at_its_offset(compiled, length):
    text, offsets = prompt(length), [0, 1, length - 2, length - 2, length]
    expected = run(compiled, text, target=0, checkpoints=list(zip(offsets, range(1, 6), strict=True)))
    assert not state(compiled, 1).any()
    assert_same(state(compiled, 5), state(compiled, 0))
    assert_same(run(compiled, text[1:], source=2, target=6), expected[1:])
    assert_same(state(compiled, 6), state(compiled, 0))
    # Two sequences start from one checkpoint, which stays as it is.
    for found in launch(compiled, [text[-2:]] * 2, RecurrentInputs.of([3, 3], [7, 8]))():
        assert_same(found, expected[-2:])
    assert_same(state(compiled, 3), state(compiled, 4))


def rejected_drafts_leave_no_trace(compiled, length):
    text = prompt(max(length, 8))
    expected = run(compiled, text, target=0, checkpoints=[(2, 1), (3, 2)])

    def step(own, other, source, replayed, drafts, checkpoints=()):
        """Runs `own` in batch slot 5, beside a sequence that overwrites the draft record of batch slot 0."""
        inputs = RecurrentInputs.of([NO_STATE, source], [NO_STATE, 3], [0, replayed], [1, drafts], checkpoints)
        return launch(compiled, [other, own], inputs, [0, 5])()[1]

    assert_same(step([*text[:4], POISON], [9], NO_STATE, 0, 3)[:4], expected[:4])
    assert_same(state(compiled, 3), state(compiled, 1))
    # This step replays two tokens, takes a checkpoint between them, and records new drafts over them.
    assert_same(step([*text[4:6], 7, 7], [8], 3, 2, 3, [(1, 1, 4)])[:2], expected[4:6])
    assert_same(state(compiled, 4), state(compiled, 2))
    assert_same(step(text[6:7], [7], 3, 1, 1), expected[6:7])  # its only token is a draft
    assert_same(step(text[7:], [6], 3, 1, 0), expected[7:])
    assert_same(state(compiled, 3), state(compiled, 0))


def a_state_continues_in_another_slot_and_spoils_no_other(compiled, length):
    text, store = prompt(length), compiled.pools[1]
    expected = run(compiled, text, target=0, checkpoints=[(length - 1, 1)])
    data = state(compiled, 1)
    assert data.shape == (1, store.layout.heads, store.layout.head_bytes)
    store.write([4, 3, 5], np.concatenate([data, np.full_like(data, 255), np.full_like(data, 255)]))
    assert_same(run(compiled, text[-1:], source=4, target=3), expected[-1:])
    assert_same(state(compiled, 3), state(compiled, 0))
    assert_same(run(compiled, text[:2], target=5), expected[:2])


STATE_CHECKS = [
    any_split_and_batch_give_the_same_bits,
    a_checkpoint_is_the_state_at_its_offset,
    rejected_drafts_leave_no_trace,
    a_state_continues_in_another_slot_and_spoils_no_other,
]


def bad_inputs_are_refused_and_change_nothing(compiled):
    run(compiled, prompt(2), target=0, checkpoints=[(1, 1)])
    before, of = compiled.pools[1].read([0, 1], 0), RecurrentInputs.of
    for inputs, cause in [
        (None, "recurrent inputs"),
        (of([0], [0]), "one entry for each sequence"),
        (of([0, SLOTS], [0, 1]), "state slot"),
        (of([0, 1], [0, -2]), "state slot"),
        (of([0, 1], [0, 1], checkpoints=[(1, 1, NO_STATE)]), "state slot"),
        (of([0, 0], [1, 1]), "written twice"),
        (of([0, 1], [0, 1], checkpoints=[(0, 1, 0)]), "written twice"),
        (of([0, 0], [0, 1]), "written by another"),
        (of([0, 1], [0, 1], [0, MAX_DRAFTS + 1]), "draft tokens"),
        (of([0, 1], [0, 1], None, [-1, 0]), "draft tokens"),
        (of([0, 1], [0, 1], None, [0, 3]), "more draft tokens than tokens"),
        (of([0, 1], [0, 1], None, [0, 1], [(1, 2, 2)]), "offset"),
        (of([0, 1], [0, 1], checkpoints=[(0, -1, 2)]), "offset"),
        (of([0, 1], [0, 1], checkpoints=[(2, 1, 2)]), "no sequence"),
        (of([0, 1], [0, 1], checkpoints=[(0, 2, 2), (0, 1, 3)]), "out of order"),
        (of([0, 1], [0, 1], checkpoints=[(1, 1, 2), (0, 1, 3)]), "out of order"),
    ]:
        with pytest.raises(ValueError, match=cause):
            launch(compiled, [prompt(2)] * 2, inputs)
    assert_same(compiled.pools[1].read([0, 1], 0), before)
