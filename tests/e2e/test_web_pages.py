"""The headers that browsers and programs send to a server with no key. `tests/browser` sends them from Chromium."""

import subprocess

import pytest

from headrace.api.http.app import OPERATIONS
from tests.support.server import serve_command, wait_until

CHROME = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) Chrome/140.0", "accept-language": "en-US,en;q=0.9"}
CHANGING_GETS = [path for each in OPERATIONS if {"GET", "POST"} <= set(each.methods) for path in each.paths]

PAGES = {
    "image tag": {"sec-fetch-site": "cross-site"},
    "another port": CHROME | {"sec-fetch-site": "same-site"},
    "prefetch or redirected link": CHROME | {"sec-fetch-site": "none"},
    "plain http": CHROME | {"host": "192.168.1.5:30000"},
    "rebinding": CHROME | {"host": "rebound.example:30000"},
    "rebinding under a false user agent": {"host": "rebound.example:30000", "accept-language": "*"},
}
PROGRAMS = {
    "curl": {"user-agent": "curl/8.5.0"},
    "gateway": {"host": "worker-0.example:30000"},
    "node": {"host": "worker-0.example:30000", "user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"},
    "powershell": {"user-agent": "Mozilla/5.0 (Windows NT 10.0; en-US) WindowsPowerShell/5.1"},
}


@pytest.mark.parametrize("page", PAGES)
def test_no_page_can_change_anything_with_a_get(server, page):
    assert "/release_memory_occupation" in CHANGING_GETS
    assert {server.http.get(path, headers=PAGES[page]).status_code for path in CHANGING_GETS} == {403}
    wait_until(lambda: "Refused a browser's request" in "".join(server.log))


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_keep_their_gets(server, program):
    assert server.http.get("/flush_cache?timeout=60", headers=PROGRAMS[program]).status_code == 200


def test_a_link_may_lead_to_the_status_page_or_a_report(server):
    link = CHROME | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    assert {server.http.get(path, headers=link).status_code for path in ("/", "/health", "/v1/models")} == {200}


def test_a_rebound_page_reads_nothing(server):
    assert server.http.get("/requests", headers=PAGES["rebinding"]).status_code == 403


def test_a_program_may_post_under_a_browser_s_name(server):
    assert server.http.post("/abort_request", json={}, headers=CHROME).status_code == 200


def test_pauses_and_released_memory_are_logged(server):
    start = len(server.log)
    for path in ("pause_generation", "continue_generation", "release_memory_occupation", "resume_memory_occupation"):
        assert server.post(f"/{path}", {"tags": ["kv_cache"]}).status_code == 200
    lines = ("is paused", "Generation continues", "Released the memory of kv_cache", "Resumed the memory of kv_cache")
    wait_until(lambda: all(line in "".join(server.log[start:]) for line in lines))


def test_a_bad_origin_stops_the_launch_before_the_model_is_read():
    command = serve_command("/no/model", "--port", 0, "--allowed-origins", "localhost:5173")
    launch = subprocess.run(command, capture_output=True, text=True)
    assert launch.returncode and "--allowed-origins cannot be 'localhost:5173'" in launch.stderr
