"""The recurrent hybrid families, loaded as a server loads them, against the reference."""

import pytest

from tests.backends.cuda.test_families import errors, slow
from tests.support.hybrids import write_hybrid


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3_5", "float16"),
        # This checkpoint's router has a near tie, which rounding to float16 could break the other way.
        pytest.param("qwen3_5_moe", "float32", marks=slow),
        *(pytest.param(each, "float16", marks=slow) for each in ("lfm2", "nemotron_h_moe", "granite_hybrid_moe")),
    ],
)
def test_a_hybrid_family_matches_the_reference(tmp_path, family, dtype):
    assert errors(write_hybrid(tmp_path, family), dtype).mean() < 0.01
