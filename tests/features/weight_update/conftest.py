from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.features.weight_update.rig import NEW, Engine, Shelf


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def engine(shelf):
    return Engine(shelf)


@pytest.fixture(scope="session")
def old_scores(shelf):
    return Engine(shelf).scores()


@pytest.fixture(scope="session")
def new_scores(shelf, old_scores):
    """What a fresh server on the new weights answers."""
    scores = Engine(shelf, NEW).scores()
    assert scores != old_scores
    return scores


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)
