import numpy as np
import pytest

from headrace.backends.cuda.kernels import recurrent as kernels
from headrace.backends.cuda.warmup import warmup_batches
from headrace.backends.ops import StateShape
from headrace.backends.recurrent import NO_STATE, RecurrentInputs
from tests.backends import recurrent
from tests.backends.cpu.rig import BATCH_SLOTS, prompt
from tests.backends.cuda.rig import ColdBackend
from tests.backends.recurrent import (
    RECURRENT_LIMITS,
    SLOTS,
    SMALL_SHAPES,
    STATE_CHECKS,
    assert_same,
    launch,
    recurrent_model,
    run,
    shape_id,
    state,
)

SHORT_CONV, DELTA_NET, MAMBA = SMALL_SHAPES


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=shape_id)
def test_agrees_with_the_reference(shape):
    recurrent.agrees_with_the_reference(ColdBackend(), shape, 5, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        StateShape("gated_delta_net", 1, 3, 6, 9, 2),
        StateShape("mamba2", 3, 3, 9, 5, 1),
        StateShape("short_conv", 5, 5, 0, 9, 4),
    ],
    ids=shape_id,
)
def test_a_layer_is_divided_between_programs(monkeypatch, shape):
    monkeypatch.setattr(kernels, "_CONV_TILE", 32)
    monkeypatch.setattr(kernels, "_SCAN_TILE", 32)
    recurrent.agrees_with_the_reference(ColdBackend(), shape, 3, 0.02, np.float16)


@pytest.mark.parametrize("check", STATE_CHECKS)
@pytest.mark.parametrize("shape", [DELTA_NET, slow(MAMBA), slow(SHORT_CONV)], ids=shape_id)
def test_state(shape, check):
    check(recurrent_model(ColdBackend(deterministic=True), shape, layers=1), 5)


@pytest.mark.parametrize("shape", [DELTA_NET, slow(MAMBA), slow(SHORT_CONV)], ids=shape_id)
def test_padded_graphs_in_flight_give_the_bits_of_eager_steps(shape):
    text, backend = prompt(7), ColdBackend(deterministic=True, graph_sizes=[4])
    compiled = recurrent_model(backend, shape, layers=1)
    expected = run(compiled, text, target=1, checkpoints=[(2, 2)])
    assert backend._device.replays == 0
    steps = [
        launch(compiled, [[5], [*text[:2], 9]], RecurrentInputs.of([NO_STATE] * 2, [NO_STATE, 3], None, [0, 2])),
        launch(compiled, [text[2:5]], RecurrentInputs.of([3], [3], [1], [2], [(0, 1, 4)]), [1]),
        launch(compiled, [text[5:]], RecurrentInputs.of([3], [3], [2]), [1]),
    ]
    first, second, third = (wait()[-1] for wait in steps)
    assert backend._device.replays == 3
    assert_same(np.concatenate([first[:2], second, third]), expected)
    assert_same(state(compiled, 3), state(compiled, 1))
    assert_same(state(compiled, 4), state(compiled, 2))
    # Neither the padding nor the warm-up has written a slot.
    *_, smallest = warmup_batches(RECURRENT_LIMITS)
    compiled.inner.launch(smallest).wait()
    assert np.isnan(compiled.pools[1].read([0, *range(5, SLOTS)], 0).view(np.float32)).all()


def test_a_step_with_more_checkpoints_than_its_graph_holds_runs_eagerly():
    backend = ColdBackend(graph_sizes=[1])
    compiled = recurrent_model(backend, SHORT_CONV, layers=1)
    run(compiled, [1], target=0, checkpoints=[(1, 1), (1, 2)])
    assert backend._device.replays == 0
    assert_same(state(compiled, 2), state(compiled, 0))


def test_bad_inputs_are_refused():
    compiled = recurrent_model(ColdBackend(), SHORT_CONV, layers=1)
    recurrent.bad_inputs_are_refused_and_change_nothing(compiled)
    with pytest.raises(ValueError, match="same draft record"):
        launch(compiled, [[1], [2]], RecurrentInputs.of([0, 1], [0, 1], None, [1, 1]), [BATCH_SLOTS - 1] * 2)
