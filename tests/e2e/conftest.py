from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import faulty_server
from tests.support.server import Server

# Long enough that an endless request outlasts any test.
LONG_CONTEXT = '{"max_position_embeddings": 131072}'


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with Server(tiny_model, "--served-model-name", "org/tiny", "--max-total-tokens", 16384) as server:
        yield server


@pytest.fixture(scope="session")
def two_slot_server(tiny_model):
    flags = ["--max-running-requests", 2, "--chunked-prefill-size", 32, "--max-total-tokens", 262144]
    with Server(tiny_model, *flags, "--json-model-override-args", LONG_CONTEXT) as server:
        yield server


@pytest.fixture(scope="session")
def smollm_server(smollm):
    with Server(smollm, "--served-model-name", "smol", "--max-total-tokens", 8192) as server:
        yield server


def _checked(server):
    yield server
    server.assert_healthy()


@pytest.fixture
def server(tiny_server):
    """A tiny model with a context of 4096. Like the other two, it is checked after each test."""
    yield from _checked(tiny_server)


@pytest.fixture
def two_slots(two_slot_server):
    yield from _checked(two_slot_server)


@pytest.fixture
def smol(smollm_server):
    yield from _checked(smollm_server)


@pytest.fixture
def client(smol):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0, http_client=http_client) as client:
        yield client


@pytest.fixture
def launch_faulty(tiny_model, tmp_path):
    """Launches a server in which some work hangs. Also returns the function that releases that work."""
    release = tmp_path / "release"
    script = [faulty_server.__file__, release]
    return lambda *flags: (Server(tiny_model, "--max-total-tokens", 4096, *flags, python_flags=script), release.touch)


@pytest.fixture
def faulty(launch_faulty):
    server, release = launch_faulty()
    with server:
        yield server, release


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)
