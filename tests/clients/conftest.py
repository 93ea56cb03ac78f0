"""Clients that others wrote, run unmodified against a real server. A test that needs `program` is marked `clients`."""

import sys
from pathlib import Path

import pytest

from tests.clients.agents import KEY, THINKING_TEMPLATE
from tests.support.gateway import offline_environment
from tests.support.markers import write_marker_model
from tests.support.server import Server

CLIENTS = Path(sys.prefix, "clients")


@pytest.fixture(scope="session")
def program():
    """Gives the path of a program that `make test-clients` has installed."""

    def find(name):
        path = CLIENTS / "bin" / name
        assert path.exists(), f"{name} is missing. Run `make test-clients`."
        return str(path)

    return find


@pytest.fixture(scope="session")
def offline_env():
    return offline_environment()


@pytest.fixture(scope="session")
def smollm_server(smollm):
    with Server(smollm, "--served-model-name", "smol", "--max-total-tokens", 16384) as server:
        yield server


@pytest.fixture
def smol(smollm_server):
    """SmolLM2-135M-Instruct, served as "smol" and checked after each test."""
    yield smollm_server
    smollm_server.assert_healthy()


@pytest.fixture(scope="session")
def thinking_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    flags = ["--reasoning-parser", "auto", "--api-key", KEY, "--context-length", 1024]
    with Server(write_marker_model(folder), *flags, key=KEY) as server:
        yield server


@pytest.fixture
def thinker(thinking_server):
    """A random model that thinks until its budget is spent. Its markers are special tokens, and it has a key."""
    yield thinking_server
    thinking_server.assert_healthy()
