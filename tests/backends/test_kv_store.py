import pytest

from headrace.backends.cpu import CpuBackend
from headrace.backends.reference import ReferenceBackend
from tests.backends import kv_store

pytestmark = [
    pytest.mark.parametrize("backend", [CpuBackend(2), ReferenceBackend()], ids=["cpu", "reference"]),
    pytest.mark.parametrize("int8", [False, True], ids=["16-bit", "int8"]),
]


@pytest.mark.parametrize("check", kv_store.CHECKS)
def test_pages_as_bytes(backend, int8, check):
    check(backend, int8)
