import json
import re
import signal
import socket
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest

from headrace.cli.main import main
from tests.support.server import TIMEOUT, Server

SMALL = ["--requests", "4", "--prompt-tokens", "10", "--output-tokens", "6"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bench(tmp_path):
    def run(*words, status=0):
        assert main(["bench", *SMALL, *words, "--json", "out.json"]) == status
        return json.loads((tmp_path / "out.json").read_text())["results"]

    return run


def counts(result):
    return tuple(result["figures"][name] for name in ("completed", "failed", "prompt_tokens", "output_tokens"))


def notes(result):
    return " ".join(result["figures"]["notes"])


def test_a_real_server(tiny_model, bench, tmp_path, capsys):
    with Server(tiny_model, "--api-key", "sesame", "--max-total-tokens", 4096, key="sesame") as server:
        [result] = bench(f"{server.url}/v1/", "--api-key", "sesame", "--rate", "200", "--prefix-tokens", "32")
        assert server.metrics()("cached_tokens_total") == 3 * 32
    assert (counts(result), notes(result)) == ((4, 0, 168, 24), "")
    assert 0 < result["figures"]["first_token_ms"]["p99"] <= result["figures"]["request_ms"]["p99"]
    printed = capsys.readouterr()
    assert ("4/4" in printed.out, printed.err) == (True, "")
    assert "sesame" not in (tmp_path / "out.json").read_text()


@pytest.mark.parametrize(
    ("habits", "expected", "note"),
    [
        ({}, (40, 24), "^$"),
        ({"refuses": lambda body: not isinstance(body["prompt"], str)}, (40, 24), "^It takes no token ids[^.]*.$"),
        ({"refuses": lambda body: "ignore_eos" in body, "stops_after": 5}, (40, 20), "ignore_eos.* 4 of 4 did not"),
        ({"refuses": lambda body: "continuous_usage_stats" in body.get("stream_options", {})}, (40, 24), "^$"),
        ({"refuses": lambda body: "stream_options" in body}, (40, 24), "^$"),
        ({"routes": {"/v1/models", "/v1/chat/completions"}}, (40, 24), "chat messages"),
        ({"stops_after": 2}, (40, 8), "4 of 4 did not have the 6"),
        ({"stops_after": 0}, (40, 0), "^4 of 4 did not have the 6"),
        ({"gives_usage": False}, (40, 24), "^$"),
        ({"gives_usage": False, "stops_after": 2}, (40, None), "4 of 4 gave no token count"),
    ],
)
def test_servers_that_differ_get_correct_token_counts(mock, bench, habits, expected, note):
    vars(mock).update(habits)
    [result] = bench(mock.url)
    assert counts(result) == (4, 0, *expected)
    assert re.search(note, notes(result))
    figures, tokens = result["figures"], expected[1]
    assert figures["tokens_per_second"] == (tokens and tokens / figures["seconds"])


@pytest.mark.parametrize(
    ("last_lines", "cause"),
    [
        ([], "before it was finished"),
        (['data: {"error": {"message": "[/oops] \\u001b[2J"}}', "data: [DONE]"], "[/oops]"),
        (['data: {"choices": [{"finish_reason": "abort"}]}', "data: [DONE]"], "before it was finished"),
        (['data: {"choi'], "OpenAI's format"),
    ],
)
def test_a_failure_midway_is_counted_and_named(mock, bench, capsys, last_lines, cause):
    mock.spoil = lambda lines: lines[:2] + last_lines if len(mock.bodies) == 3 else lines
    [result] = bench(mock.url, "--concurrency", "1", status=1)
    assert counts(result) == (3, 1, 30, 18)
    printed = capsys.readouterr()
    assert cause in printed.out
    assert "\x1b" not in printed.out
    assert printed.err == "headrace: 1 of the requests failed.\n"


def test_a_silent_server_times_out(capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert main(["bench", f"http://127.0.0.1:{silent.getsockname()[1]}", "--timeout", "0.05"]) == 1
    assert "silent for 0.05 s" in capsys.readouterr().err


def test_an_unreachable_server_is_named(capsys):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert main(["bench", url]) == 1
    assert f"The connection to {url} failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("{url} --api-key secret", "401.*Wrong key"),
        ("{url} --api-key secret\N{EM DASH}", "ASCII"),
        ("{url}/elsewhere", "404"),
        ("{url}?key=secret", "no password or query"),
        ("{url} --workloads solo,sole", "'sole' is not one of"),
        ("{url} --rate nan", "--rate: must be from"),
        ("{url} --requests 0", "--requests: must be from"),
        ("{url} --json absent/out.json", "folder that exists"),
        ("absent.json", "No such file"),
        ("newer.json", "has format 2"),
        ("other.json", "not a file that"),
    ],
)
def test_a_mistake_is_one_line_without_the_key(mock, tmp_path, capsys, words, cause):
    (tmp_path / "newer.json").write_text('{"format": 2}')
    (tmp_path / "other.json").write_text("[]")
    assert main(["bench", *words.format(url=mock.url).split()]) == 1
    error = capsys.readouterr().err
    assert re.fullmatch(f"headrace: .*{cause}.*\n", error)
    assert "secret" not in error
    assert mock.bodies == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_saved_results_compare_with_servers(mock, bench, tmp_path, encoding):
    [first] = bench(f"old={mock.url}")
    (tmp_path / "again.json").write_text((tmp_path / "out.json").read_text(), encoding, newline="\r\n")
    name = "<b>&[/x]"
    results = bench("out.json", "again.json", f"{name}={mock.url}", "--output-tokens", "5", "--chart", "chart.svg")
    assert results[:2] == [first, first | {"name": "again: old"}]
    texts = {text.text for text in ElementTree.parse(tmp_path / "chart.svg").iterfind("{*}text")}
    assert {"old", "again: old", name, "custom 1", "custom 2"} <= texts  # different work gets different columns


def test_ctrl_c_keeps_the_workloads_that_ended(mock, tmp_path):
    stuck, release = threading.Event(), threading.Event()
    mock.before_reply = lambda body: body["max_tokens"] == 6 and (stuck.set(), release.wait(TIMEOUT))
    words = ["bench", mock.url, "--workloads", "solo", *SMALL, "--json", "out.json"]
    with subprocess.Popen([sys.executable, "-m", "headrace", *words], stderr=subprocess.PIPE) as process:
        assert stuck.wait(TIMEOUT)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    release.set()
    assert [result["workload_name"] for result in json.loads((tmp_path / "out.json").read_text())["results"]] == [
        "solo"
    ]
