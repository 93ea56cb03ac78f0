import pytest
from msgspec.structs import replace

from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import StateShape
from headrace.backends.recurrent import RecurrentInputs
from tests.backends import recurrent
from tests.backends.cpu.rig import BATCH_SLOTS, prompt
from tests.backends.recurrent import (
    SMALL_SHAPES,
    STATE_CHECKS,
    assert_same,
    kv_shape,
    launch,
    recurrent_model,
    run,
    shape_id,
    state,
)

# The wider heads fill whole tiles and leave a panel over, on every instruction set.
SHAPES = [
    *SMALL_SHAPES,
    StateShape("short_conv", 2, 2, 0, 64, 1),
    StateShape("gated_delta_net", 1, 3, 33, 75, 2),
    StateShape("gated_delta_net", 2, 4, 128, 128, 4),
    StateShape("mamba2", 1, 3, 32, 80, 5),
]
LENGTH = 70  # more than two of the runs that a task is divided into


@pytest.mark.parametrize("shape", SHAPES, ids=shape_id)
def test_agrees_with_the_reference(backend, shape):
    recurrent.agrees_with_the_reference(backend, shape, LENGTH, 2e-4)


@pytest.mark.parametrize("shape", SHAPES, ids=shape_id)
def test_state(backend, shape):
    for check in STATE_CHECKS:
        check(recurrent_model(backend, shape), LENGTH)


@pytest.mark.parametrize("shape", SHAPES, ids=shape_id)
def test_the_thread_count_changes_no_bit(shape):
    one, several = (recurrent_model(CpuBackend(threads), shape) for threads in (1, 5))
    assert_same(run(several, prompt(LENGTH), target=0), run(one, prompt(LENGTH), target=0))
    assert_same(state(several, 0), state(one, 0))


def test_a_slot_of_unpadded_heads_has_the_size_that_its_group_declares():
    shape = StateShape("gated_delta_net", 2, 4, 32, 16, 4)
    assert state(recurrent_model(CpuBackend(1), shape), 0).nbytes == kv_shape(shape, 2).groups[1].bytes_per_slot


def test_bad_inputs_are_refused():
    compiled = recurrent_model(CpuBackend(1), SMALL_SHAPES[1])
    recurrent.bad_inputs_are_refused_and_change_nothing(compiled)
    drafting = RecurrentInputs.of([0, 1], [0, 1], None, [1, 1])
    with pytest.raises(ValueError, match="same draft record"):
        launch(compiled, [[1], [2]], drafting, [3, 3])
    with pytest.raises(ValueError, match="batch slot"):
        launch(compiled, [[1], [2]], drafting, [0, BATCH_SLOTS])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kind": "mamba2"}, "another kind of layer"),
        ({"value_size": 6}, "width does not match"),
        ({"conv_kernel": 5}, "size does not match"),
        ({"groups": 3}, "must divide"),
        ({"key_size": 0}, "out of range"),
        ({"key_size": 1 << 40}, "too large"),
    ],
)
def test_a_layer_must_match_its_cache_group(monkeypatch, change, cause):
    monkeypatch.setattr(recurrent, "kv_shape", lambda shape, layers: kv_shape(replace(shape, **change), layers))
    with pytest.raises(ValueError, match=cause):
        recurrent_model(CpuBackend(1), SMALL_SHAPES[1])
