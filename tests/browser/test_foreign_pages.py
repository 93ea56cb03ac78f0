"""A page from a second loopback origin tries every way that it has to call a server with no key."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.server import Server, wait_until

pytestmark = pytest.mark.browser

ADD = "const add = (tag, fields) => document.body.appendChild(Object.assign(document.createElement(tag), fields));"
GETS = {
    "image": "add('img', {src: url, referrerPolicy: 'no-referrer'})",
    "script": "add('script', {src: url})",
    "stylesheet": "add('link', {rel: 'stylesheet', href: url})",
    "prefetch": "add('link', {rel: 'prefetch', href: url})",
    "iframe": "add('iframe', {src: url})",
    "form": "add('form', {action: url}).submit()",
    "navigation": "location.href = url",
    "popup": "open(url, '_blank', 'noreferrer')",
    "no-cors fetch": "fetch(url, {mode: 'no-cors', referrerPolicy: 'no-referrer'})",
    "fetch": "fetch(url).catch(() => {})",
}
POSTS = {
    "form": "add('form', {action: url, method: 'POST', enctype: 'text/plain'}).submit()",
    "beacon": "navigator.sendBeacon(url, '{}')",
    "ping": "add('a', {href: '#here', ping: url}).click()",
    "no-cors fetch": "fetch(url, {method: 'POST', body: '{}', mode: 'no-cors', referrerPolicy: 'no-referrer'})",
}


@pytest.fixture(scope="module")
def site_port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "index.html").write_text("<!doctype html><title>Another site</title><body>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def keyless(tiny_model, site_port):
    with Server(tiny_model, "--allowed-origins", f"http://app.localhost:{site_port}") as server:
        yield server


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def statuses(server, path):
    """How often the route has answered 403, and how often anything else."""
    lines = server.http.get("/metrics").text.splitlines()
    found = (line for line in lines if line.startswith("sglang:http_responses_total") and f'"{path}"' in line)
    counts = {"403": 0.0, "other": 0.0}
    for line in found:
        counts["403" if '"403"' in line else "other"] += float(line.split()[-1])
    return counts


def assert_refused(server, path, attempt, idle_page):
    before = statuses(server, path)
    attempt()
    # Playwright holds back a new frame or window until it is next called.
    wait_until(lambda: idle_page.evaluate("true") and statuses(server, path) != before)
    assert statuses(server, path)["other"] == before["other"]


# Chromium sends no `Sec-Fetch-*` headers to a `.test` name, just as it sends none to a server elsewhere on the network.
@pytest.mark.parametrize(
    ("page_host", "server_host"), [("localhost", "127.0.0.1"), ("127.0.0.1", "127.0.0.1"), ("localhost", "lan.test")]
)
def test_a_foreign_page_changes_nothing(keyless, page, site_port, page_host, server_host):
    base = f"http://{server_host}:{urlsplit(keyless.url).port}"
    for path, scripts in [("/release_memory_occupation", GETS), ("/pause_generation", POSTS)]:
        for script in scripts.values():
            tab = page.context.new_page()
            tab.goto(f"http://{page_host}:{site_port}")
            assert_refused(keyless, path, partial(tab.evaluate, f"url => {{ {ADD} {script}; }}", base + path), page)
    keyless.assert_healthy()


def test_a_page_whose_name_now_points_at_the_server_changes_and_reads_nothing(keyless, page):
    page.goto(f"http://rebound.test:{urlsplit(keyless.url).port}/metrics")  # This document has the server's origin.
    call = "([path, options]) => fetch(path, {referrerPolicy: 'no-referrer', ...options}).then(reply => reply.status)"
    disguise = {"headers": {"user-agent": "curl/8.5.0", "accept": "*/*", "accept-language": "*"}}
    for arguments in [
        ("/release_memory_occupation", {}),
        ("/release_memory_occupation", disguise),
        ("/pause_generation", {"method": "POST"}),
        ("/requests", {}),
    ]:
        assert page.evaluate(call, arguments) == 403
    keyless.assert_healthy()


def test_an_allowed_origin_reads_its_answer_and_another_does_not(keyless, page, site_port):
    call = """url => fetch(url, {
        method: 'POST',
        headers: {'content-type': 'application/json', authorization: 'Bearer unused'},
        body: JSON.stringify({input_ids: [5], sampling_params: {max_new_tokens: 2, ignore_eos: true}}),
    }).then(reply => reply.json()).then(reply => reply.output_ids.length, () => 'blocked')"""
    for host, outcome in [("app.localhost", 2), ("localhost", "blocked")]:
        page.goto(f"http://{host}:{site_port}")
        assert page.evaluate(call, f"{keyless.url}/generate") == outcome


def test_a_link_from_another_site_opens_the_status_page(keyless, page, site_port):
    page.goto(f"http://localhost:{site_port}")
    with page.expect_response(lambda response: "/requests?" in response.url) as poll:
        page.evaluate(f"url => {{ {ADD} add('a', {{href: url}}).click(); }}", keyless.url)
    assert poll.value.status == 200
