from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.features.weight_update.rig import NEW, CheckpointStore, Engine


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return CheckpointStore(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def engine(store):
    return Engine(store)


@pytest.fixture(scope="session")
def old_logprobs(store):
    return Engine(store).logprobs()


@pytest.fixture(scope="session")
def new_logprobs(store, old_logprobs):
    """The logprobs of a fresh server on the new weights."""
    logprobs = Engine(store, NEW).logprobs()
    assert logprobs != old_logprobs
    return logprobs


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)
