import pytest

from headrace.backends.reference import ReferenceBackend
from tests.backends import recurrent
from tests.backends.recurrent import SMALL_SHAPES, STATE_CHECKS, kv_shape, recurrent_model, run, shape_id


@pytest.mark.parametrize("check", STATE_CHECKS)
@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=shape_id)
def test_state(shape, check):
    check(recurrent_model(ReferenceBackend(), shape), 9)


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=shape_id)
def test_a_slot_has_the_size_that_its_group_declares(shape):
    compiled = recurrent_model(ReferenceBackend(), shape)
    assert compiled.pools[1].read([0], 0).nbytes == kv_shape(shape, 2).groups[1].bytes_per_slot


def test_bad_inputs_are_refused():
    compiled = recurrent_model(ReferenceBackend(), SMALL_SHAPES[0])
    recurrent.bad_inputs_are_refused_and_change_nothing(compiled)
    with pytest.raises(ValueError, match="never recorded"):
        run(compiled, [1], replayed=1)
