import pytest

from tests.runner.distributed.rig import CONFIG
from tests.support.checkpoints import random_weights, write_checkpoint


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Two checkpoints of one shape."""
    return [write_checkpoint(tmp_path_factory.mktemp("ranks"), CONFIG, random_weights(CONFIG, seed)) for seed in (0, 1)]
