import ml_dtypes
import numpy as np

from headrace.backends.dtypes import BFLOAT16, round_to_bfloat16, widen

EVERY = np.arange(2**16, dtype=np.uint16)


def test_every_bfloat16_widens_as_in_ml_dtypes():
    assert BFLOAT16.name == "bfloat16"
    np.testing.assert_array_equal(widen(EVERY.view(BFLOAT16)), EVERY.view(ml_dtypes.bfloat16).astype(np.float32))


@np.errstate(all="ignore")
def test_values_around_every_tie_round_as_in_ml_dtypes():
    lower_halves = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (EVERY.astype(np.uint32)[:, None] << 16 | lower_halves).view(np.float32)
    expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(widen(round_to_bfloat16(values)), expected)
