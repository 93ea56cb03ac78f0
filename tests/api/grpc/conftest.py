import pytest

from tests.api.grpc.worker import LONG_CONTEXT_FLAGS, Worker


@pytest.fixture(scope="session")
def shared_worker(tiny_model):
    with Worker(tiny_model, *LONG_CONTEXT_FLAGS, "--served-model-name", "org/tiny", "--weight-version", "v7") as worker:
        yield worker


@pytest.fixture
def worker(shared_worker):
    """A tiny model behind both protocols, checked after each test."""
    yield shared_worker
    shared_worker.assert_healthy()
