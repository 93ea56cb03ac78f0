import pytest

from tests.backends import kv_store
from tests.backends.cuda.rig import ColdBackend


@pytest.mark.parametrize("check", kv_store.CHECKS)
def test_pages_as_bytes(check):
    check(ColdBackend(deterministic=True), int8=False)
