"""Taking rows and columns of quantized matrices."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.quantized import FP8, GGUF_MXFP4, IQ4_NL, Q2_K, SUPERBLOCK_SCHEMES, Quantized, dequantize
from tests.support.superblocks import random_superblocks, scheme_name


@pytest.mark.parametrize(("starts", "width"), [([256], 512), ([384, 0, 128], 128), ([96], 160)])
@pytest.mark.parametrize("scheme", [*SUPERBLOCK_SCHEMES, FP8], ids=scheme_name)
def test_runs_of_columns_keep_their_values(scheme, starts, width):
    if scheme is FP8:
        rng = np.random.default_rng(0)
        values = Quantized(FP8, rng.integers(127, size=(5, 768), dtype=np.uint8), rng.random((5, 6), np.float32))
    else:
        values = random_superblocks(scheme, 5, 768)
    taken = values.take_columns(starts, width).rows(np.array([4, 1]))
    expected = np.hstack([dequantize(values)[[4, 1], start : start + width] for start in starts])
    np.testing.assert_array_equal(dequantize(taken), expected)
    assert (taken.scheme == scheme) == (width % (scheme.superblock or scheme.block) == 0)


def test_a_block_is_never_split():
    assert random_superblocks(Q2_K, 2, 256).columns(range(16, 48)) is None


@pytest.mark.parametrize(
    ("scheme", "array", "value"),
    [(Q2_K, "scales", np.inf), (Q2_K, "offsets", np.nan), (IQ4_NL, "factors", np.inf), (GGUF_MXFP4, "factors", 255)],
)
def test_a_scale_that_is_not_finite_is_noticed(scheme, array, value):
    values = random_superblocks(scheme, 2, 256)
    damaged = getattr(values, array).copy()
    damaged[1, -1] = value
    assert values.is_finite() and not replace(values, **{array: damaged}).is_finite()
