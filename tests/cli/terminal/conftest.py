import threading

import pytest

from tests.cli.terminal.rig import KEY, Mock
from tests.support.server import Server


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture(scope="session")
def server(tiny_model):
    """A server whose queue is so short that a batch overloads it."""
    flags = "--api-key", KEY, "--max-running-requests", 4, "--max-queued-requests", 2, "--threads", 1
    with Server(tiny_model, *flags, key=KEY) as running:
        yield running
