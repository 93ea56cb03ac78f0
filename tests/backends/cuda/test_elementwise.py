"""The elementwise operations and column copies, against the reference."""

import numpy as np

from headrace.backends.reference import ReferenceBackend
from tests.backends.cpu.test_elementwise import results
from tests.backends.cuda.rig import ColdBackend


def test_each_operation_agrees_with_the_reference():
    for found, expected in zip(results(ColdBackend(), rows=3), results(ReferenceBackend(), rows=3), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
