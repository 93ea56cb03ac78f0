import sys

import pytest

from tests.soak.overload import missing_outcomes, soak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_short_overload_loses_nothing(tiny_model):
    outcomes, _, _ = soak(tiny_model, seconds=5)
    assert missing_outcomes(outcomes) == [], outcomes
