"""The status page in Chromium, against real servers. `make test` has no Playwright, so only fixtures import it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import Server, wait_until

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TEST_NAMES = "--host-resolver-rules=MAP *.test 127.0.0.1"


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Chromium is needed. On Debian: sudo apt install chromium. Or name it with CHROMIUM=/path/to/it."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, TEST_NAMES, "--no-proxy-server"])


@pytest.fixture(scope="session")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture
def visit(browser):
    """Opens a server's page. No script may fail, break the policy, call another host or put a key into a URL."""
    contexts, faults = [], []

    def visit(server, prepare=lambda page: None, **options):
        def check(request):
            if not request.url.startswith(server.url) or "secret" in request.url:
                faults.append(request.url)

        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("request", check)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        prepare(page)
        page.goto(server.url)
        return page

    yield visit
    for context in contexts:
        for page in context.pages:  # A route handler that is still running would otherwise fail the next test.
            page.unroute_all(behavior="ignoreErrors")
        context.close()
    assert faults == []


@pytest.fixture(scope="session")
def shared_server(tiny_model):
    with Server(
        tiny_model, "--max-running-requests", 4, "--preferred-sampling-params", '{"max_new_tokens": 12}'
    ) as one:
        yield one


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.assert_healthy()


@pytest.fixture
def park():
    """Pauses a server and sends it a request, which stays live. Gives the future of its reply."""
    servers = set()

    def park(server, rid, text="Hello"):
        servers.add(server)
        server.post("/pause_generation", {"mode": "in_place"})
        before = server.load()["num_waiting_reqs"]
        reply = threads.submit(server.generate, rid=rid, text=text, sampling_params={"max_new_tokens": 4})
        wait_until(lambda: server.load()["num_waiting_reqs"] > before)
        return reply

    with ThreadPoolExecutor(16) as threads:
        yield park
        for server in servers:
            server.post("/continue_generation", {})
