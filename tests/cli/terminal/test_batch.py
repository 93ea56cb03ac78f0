import hashlib
import json
import os
import re
import signal
import subprocess
import tracemalloc
from collections import Counter

import pytest

from headrace.cli.main import main
from headrace.clients.batch import source
from tests.cli.terminal.rig import HEADRACE, KEY, Terminal, echo, run
from tests.support.checkpoints import write_tiny_llama
from tests.support.embedders import write_tiny_bert
from tests.support.server import TIMEOUT, Server, wait_until


def request(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body or {"prompt": name}})


def numbered(count):
    return [request(f"q{n}") for n in range(count)]


class Batch:
    def __init__(self, folder, url, capsys):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.url, self._capsys = url, capsys

    def write(self, lines):
        self.input.write_text("".join(line + "\n" for line in lines))

    def words(self, *flags):
        return list(map(str, ["batch", self.url, "-i", self.input, "-o", self.output, *flags]))

    def run(self, *flags):
        status = main(self.words(*flags))
        self.said = self._capsys.readouterr().err
        return status

    def results(self):
        """Returns the results in the input's order."""
        found = map(json.loads, self.output.read_bytes().splitlines())
        return sorted(found, key=lambda result: int(result["id"].split("_")[2]))

    def assert_answered(self, count):
        pairs = [(result["custom_id"], result["response"]["body"]["choices"][0]["text"]) for result in self.results()]
        assert pairs == [(f"q{n}", f"q{n}") for n in range(count)]


@pytest.fixture
def batch(tmp_path, mock, capsys):
    return Batch(tmp_path, mock.url, capsys)


def test_a_loaded_model_and_an_overloaded_server_give_the_same_results(batch, tiny_model, server):
    greedy, hello = {"temperature": 0, "max_tokens": 30}, [{"role": "user", "content": "Hello"}]
    batch.write(
        [
            request("chat", "/v1/chat/completions", messages=hello, **greedy),
            request("response", "/v1/responses", input="Hello", temperature=0, max_output_tokens=30),
            request("wrong", prompt="Hello", temperature="hot"),
            request("vector", "/v1/embeddings", input="Hello"),
            *(request(f"q{n}", prompt=f"Number {n}", **greedy) for n in range(40)),
        ]
    )

    def gist():
        chat, response, wrong, vector, *rest = (result["response"] for result in batch.results())
        assert [each["status_code"] for each in (chat, response, wrong, vector)] == [200, 200, 400, 400]
        assert chat["body"]["choices"][0]["message"]["content"] == response["body"]["output"][0]["content"][0]["text"]
        return chat["body"]["choices"][0]["message"], wrong, [each["body"]["choices"][0]["text"] for each in rest]

    batch.url = server.url
    assert batch.run("--api-key", KEY, "--concurrency", 32) == 2
    assert re.search("Line 3: .*temperature", batch.said)
    assert server.metrics()("http_responses_total", status_code="503") > 0
    remote = gist()

    batch.output.unlink()
    batch.url = tiny_model
    done = run(*batch.words("--max-running-requests", 8, "--api-key", "unused"), text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Lines: 44; 42 succeeded, 2 failed." in done.stderr
    assert gist() == remote


def test_embeddings_with_a_progress_bar(batch, tmp_path, tiny_model):
    batch.url = write_tiny_bert(tmp_path / "bert", vocab_size=49152)
    batch.write([request("a", "/v1/embeddings", input=["one", "two"]), request("b", "/v1/embeddings", input="two")])
    with Terminal(*batch.words("--tokenizer-path", tiny_model)) as terminal:
        assert re.search("━.*2/2", terminal.until("2 succeeded, 0 failed"))
        assert terminal.process.wait(TIMEOUT) == 0
    both, one = (result["response"]["body"]["data"] for result in batch.results())
    assert both[0]["embedding"] != both[1]["embedding"] == one[0]["embedding"]


def test_the_documented_input_works(batch, server, pytestconfig):
    page = (pytestconfig.rootpath / "docs/command-line.md").read_text()
    batch.write(re.search("```json\n(.*?)```", page, re.DOTALL)[1].splitlines())
    batch.url = server.url
    assert batch.run("--api-key", KEY) == 0
    assert [result["custom_id"] for result in batch.results()] == ["a", "b"]


def test_each_bad_line_gets_an_error_that_names_it(batch, mock, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_BYTES", 300_000)
    cases = [
        (b'{"custom_id": "cut', None, "invalid_json_line", "not valid JSON"),
        (request("n", prompt="x" * 999, top_p=float("nan")).encode(), None, "invalid_json_line", '"top_p": NaN'),
        (b"[1]", None, "invalid_json_line", "not a JSON object"),
        (b'{"body": ' + b"[" * 200_000, None, "invalid_json_line", "not valid JSON"),
        (b'{"custom_id": "a", "body": {"prompt": "\xe9"}}', None, "invalid_json_line", "not UTF-8"),
        (b'{"custom_id": "\\ud800"}', None, "invalid_json_line", "not valid JSON"),
        (b"{}", None, "missing_custom_id", "`custom_id` is missing"),
        (request(7).encode(), None, "invalid_custom_id", "must be a string, and is 7"),
        (request("q0").encode(), None, "duplicate_custom_id", '"q0" is a duplicate of line 1'),
        (request("b").replace("POST", "GET").encode(), "b", "invalid_method", '"GET"'),
        (request("c", "/flush_cache\x1b\x9b").encode(), "c", "invalid_url", "/flush_cache"),
        (request("d", []).encode(), "d", "invalid_url", "and is []"),
        (b'{"custom_id": "e", "url": "/v1/completions"}', "e", "invalid_body", "`body`"),
        (request("f", stream=True).encode(), "f", "streaming_unsupported", "`stream`"),
        (request("g", prompt="x" * 3_000_000).encode(), None, "line_too_long", "longer than the limit"),
    ]
    first, last = (line.encode() for line in numbered(2))
    batch.input.write_bytes(b"\n".join([first, b"", *(case[0] for case in cases), last]))
    assert batch.run() == 2
    assert "Lines: 17; 2 succeeded, 15 failed." in batch.said
    assert not {"\x1b", "\x9b"} & set(batch.said)
    assert sorted(body["prompt"] for body in mock.bodies) == ["q0", "q1"]
    for number, (result, (_, name, code, cause)) in enumerate(zip(batch.results()[1:-1], cases, strict=True), 3):
        assert (result["custom_id"], result["response"], result["error"]["code"]) == (name, None, code)
        assert re.match(f"Line {number}: .*{re.escape(cause)}", result["error"]["message"])
    assert (batch.run(), len(batch.results()), len(mock.bodies)) == (2, 17, 2)


def test_a_file_as_windows_saves_it(batch, mock):
    batch.input.write_bytes("\ufeff{}\r\n\r\n \t\r\n{}\r\n\ufeff{}".format(*numbered(3)).encode())
    assert batch.run() == 0
    batch.assert_answered(3)
    batch.input.write_text(batch.input.read_text(encoding="utf-8").replace("\ufeff", "") + "\n\n")
    assert (batch.run(), len(mock.bodies)) == (0, 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\r\n".join(numbered(2)).encode("utf-16"), "save the file as UTF-8"),
        (json.dumps(json.loads(request("q0")), indent=1).encode(), "Line 1: it is not valid JSON"),
        (f"[{request('q0')}]".encode(), "got `array`"),
        ("\r".join(numbered(2)).encode(), r"}}\r{"),
    ],
)
def test_a_file_of_another_form_is_refused_whole_and_works_once_converted(batch, content, cause):
    batch.input.write_bytes(content)
    assert (batch.run(), batch.output.exists()) == (1, False)
    assert re.search(f"one JSON object on each line.*{re.escape(cause)}", batch.said)
    batch.write(numbered(2))
    assert batch.run() == 0


def test_a_dash_is_not_taken_for_the_name_of_an_output(batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batch.write(numbered(1))
    assert (batch.run("-o", "-"), "a plain file" in batch.said, (tmp_path / "-").exists()) == (1, True, False)


def test_a_stored_output_still_opens(batch, mock):
    batch.write(numbered(2))
    stored = '{"id":"batch_req_1_a641332ee20c00d1","custom_id":"q0","response":{"status_code":200,"request_id":"r",'
    batch.output.write_text(stored + '"body":{"choices":[{"text":"q0"}]}},"error":null}\n')
    assert (batch.run(), mock.bodies) == (0, [{"prompt": "q1"}])
    batch.assert_answered(2)


def test_another_model_is_refused_unless_the_mix_is_asked_for(batch, mock):
    batch.write(numbered(1))
    batch.run()
    batch.write(numbered(2))
    batch.output.write_bytes(before := batch.output.read_bytes() + b'{"id":')
    mock.models = [{"id": "other"}]
    assert (batch.run(), batch.output.read_bytes(), len(mock.bodies)) == (1, before, 1)
    assert "its line 1 comes from the model 'mock', and not 'other'" in batch.said
    assert batch.run("--mix-models") == 0
    assert [result["response"]["served_by"]["model"] for result in batch.results()] == ["mock", "other"]


def test_a_server_of_several_models_may_list_them_in_any_order(batch, mock):
    for count, names in enumerate(["ab", "cba"], 1):
        mock.models = [{"id": name} for name in names]
        batch.write(numbered(count))
        assert batch.run() == 0


@pytest.mark.parametrize(("model", "status"), [("mock:sql", 1), ("mock", 0)])
def test_another_adapter_under_one_name_is_refused_if_it_was_used(batch, mock, model, status):
    for count, expected in [(1, 0), (2, status)]:
        mock.models = [{"id": "mock"}, {"id": "sql", "parent": "mock", "root": f"v{count}"}]
        batch.write([request(f"q{n}", prompt="a", model=model) for n in range(count)])
        assert batch.run() == expected


def test_a_server_that_comes_back_with_another_model_stops_the_run(batch, mock):
    def answer(body):
        if len(mock.bodies) != 2:
            return echo(body)
        mock.models = [{"id": "other"}]
        return None

    mock.answer = answer
    batch.write(numbered(5))
    assert (batch.run("--concurrency", 1), "model has changed" in batch.said) == (1, True)
    batch.assert_answered(1)


def test_other_weights_under_the_same_name_are_refused(batch, tmp_path):
    lines = [request(f"q{n}", prompt=[5, 6], max_tokens=1) for n in range(3)]
    folder = write_tiny_llama(tmp_path / "model", vocab_size=320)
    with Server(folder, "--skip-tokenizer-init", "--threads", 1) as server:
        batch.url = server.url
        for count in (1, 2):
            batch.write(lines[:count])
            assert batch.run() == 0
        write_tiny_llama(folder, vocab_size=320, seed=1)
        assert server.post("/update_weights_from_disk", {"model_path": str(folder)}).json()["success"]
        batch.write(lines)
        assert (batch.run(), len(batch.results())) == (1, 2)
        assert "other weights" in batch.said


@pytest.mark.parametrize(("asked", "replied", "status"), [({}, None, 0), ({}, "other", 1), ({"model": "x"}, "x", 0)])
def test_an_output_without_served_by_is_checked_by_the_name_in_its_replies(
    batch, server, tiny_model, asked, replied, status
):
    batch.url = server.url
    batch.write([first := request("q0", prompt="a", **asked), request("q1", prompt="a", max_tokens=1)])
    response = {"status_code": 200, "request_id": "r", "body": {"model": replied or str(tiny_model)}}
    name = f"batch_req_1_{hashlib.sha256(first.encode()).hexdigest()[:16]}"
    stored = json.dumps({"id": name, "custom_id": "q0", "response": response, "error": None}) + "\n"
    batch.output.write_text(stored)
    assert (batch.run("--api-key", KEY), len(batch.results())) == (status, 2 - status)
    assert batch.output.read_text().startswith(stored)


def test_a_run_resumes_from_a_cut_at_any_byte(batch, mock):
    batch.write([*numbered(2), request("q0")])
    batch.run("--concurrency", 1)
    whole, expected = batch.output.read_bytes(), batch.results()
    ends = [found.end() for found in re.finditer(b"\n", whole)]
    cuts = {*range(0, 40, 3), *(end + offset for end in ends for offset in (-2, -1, 0, 1, 20, 90))}
    for kept in [
        *(whole[:cut] for cut in sorted(cuts)),
        whole[: ends[0] + 50] + bytes(99),
        whole[: ends[0]] + bytes(9),
    ]:
        batch.output.write_bytes(kept)
        mock.bodies.clear()
        assert (batch.run("--concurrency", 1), batch.results()) == (2, expected)
        assert len(mock.bodies) == 2 - kept.count(b'"error":null}')


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_running_batch_keeps_others_out_and_a_stopped_one_resumes(batch, mock, stop):
    batch.write(numbered(50))
    mock.answer = lambda body: (int(body["prompt"][1:]) % 10 or mock.released.wait()) and echo(body)
    with subprocess.Popen([*HEADRACE, *batch.words()], stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: batch.output.exists() and batch.output.read_bytes().count(b"\n") == 45)
        assert (batch.run(), batch.said) == (1, f"headrace: Another run is writing {batch.output}.\n")
        first.send_signal(stop)
        said = first.communicate(timeout=TIMEOUT)[1]
    if stop == signal.SIGINT:
        assert (first.returncode, "45 succeeded, 0 failed, 5 left" in said) == (130, True)
    mock.released.set()
    assert (batch.run(), len(mock.bodies)) == (0, 55)
    batch.assert_answered(50)
    assert {*batch.output.parent.iterdir()} == {batch.input, batch.output}


def test_a_line_can_be_corrected_and_more_added(batch, mock):
    batch.write([request("q0"), "{"])
    assert batch.run() == 2
    batch.output.write_text(json.dumps(batch.results()[0], sort_keys=True))
    batch.write(numbered(3))
    assert (batch.run(), len(mock.bodies)) == (0, 3)
    batch.assert_answered(3)


@pytest.mark.parametrize(
    ("lines", "spoil", "cause"),
    [
        ([request("q0"), request("q1", prompt="new")], lambda text: text + b'{"id":', "line 2 .* changed.* Delete its"),
        (numbered(1), lambda text: text, "answers another input"),
        (["", *numbered(2)], lambda text: text, "answers another input"),
        (numbered(2), lambda text: text * 2, "line 3 is a second result"),
        (numbered(2), lambda text: text[:50] + b"\n" + text, "line 1 is not a result"),
        (numbered(2), lambda text: text + b"my notes", "line 3 is not a result"),
        (numbered(2), lambda _: request("q0").encode(), "line 1 is not a result"),
        (numbered(2), lambda _: b'{"id":"batch_req_6a1f","custom_id":"q0"}', "line 1 is not a result"),
        (numbered(2), lambda _: bytes(100), "line 1 is not a result"),
    ],
)
def test_an_output_of_something_else_is_left_alone(batch, mock, lines, spoil, cause):
    batch.write(numbered(2))
    batch.run()
    batch.write(lines)
    batch.output.write_bytes(before := spoil(batch.output.read_bytes()))
    assert (batch.run(), batch.output.read_bytes(), len(mock.bodies)) == (1, before, 2)
    assert re.search(cause, batch.said)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(os.link, "is the input"), (os.symlink, "is the input"), (lambda _, path: os.mkfifo(path), "a plain file")],
)
def test_unusable_output_paths_are_refused(batch, make, cause):
    batch.write(numbered(1))
    make(batch.input, batch.output)
    assert (batch.run(), batch.input.read_text()) == (1, numbered(1)[0] + "\n")
    assert cause in batch.said


def test_an_input_that_is_rewritten_during_the_run(batch, mock):
    lines = [request(f"q{n}", prompt=f"q{n}", padding="x" * 100_000) for n in range(20)]
    batch.write(lines)
    mock.answer = lambda body: batch.write(line.replace("x", "y") for line in lines) or echo(body)
    assert batch.run("--concurrency", 1) == 1
    assert "changed during the run" in batch.said
    assert not any("y" in body["padding"] for body in mock.bodies)


def test_an_input_that_is_replaced_during_the_run(batch, mock):
    batch.write(numbered(1))
    mock.answer = lambda body: batch.input.unlink() or batch.write(numbered(2)) or echo(body)
    assert (batch.run(), "changed during the run" in batch.said) == (1, True)


def test_an_output_that_is_removed_during_the_run(batch, mock):
    batch.write(numbered(1))
    mock.answer = lambda body: batch.output.unlink() or echo(body)
    assert (batch.run(), "was removed or replaced" in batch.said) == (1, True)


def test_a_full_disk_and_a_piped_input(batch):
    batch.write(numbered(20))
    limited = ["sh", "-c", 'ulimit -f 2; exec "$@"', "sh", *HEADRACE, *batch.words()]
    done = subprocess.run(limited, capture_output=True, text=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert (done.returncode, f"Cannot write {batch.output}: File too large" in done.stderr) == (1, True)
    assert run(*batch.words("-i", "-"), input=batch.input.read_bytes()).returncode == 0
    batch.assert_answered(20)


BUSY = [None, (503, "busy"), (429, {"error": {"message": "slow down"}}), (502, "<html>"), (200, '{"choices": [')]
UNCLEAR = [
    (500, {"error": {"message": "failed"}}),
    (404, "page not found"),
    (200, {"choices": [{"text": "q", "finish_reason": "abort"}]}),
    (200, {"status": "cancelled"}),
]


def test_a_choice_that_violates_its_schema_is_kept_beside_the_others(batch, mock):
    violation = {"finish_reason": "abort", "error": {"message": "`not` is violated"}}
    mock.answer = lambda body: (200, {"choices": [violation, {"text": "valid", "finish_reason": "stop"}]})
    batch.write(numbered(1))
    assert (batch.run(), len(mock.bodies)) == (0, 1)
    assert "`not` is violated" in batch.output.read_text() and '"valid"' in batch.output.read_text()


def test_failed_attempts_are_retried(batch, mock):
    failures, tries = BUSY + UNCLEAR, Counter()

    def answer(body):
        tries[body["prompt"]] += 1
        return failures[int(body["prompt"][1:])] if tries[body["prompt"]] == 1 else echo(body)

    mock.answer = answer
    batch.write(numbered(len(failures)))
    assert (batch.run(), set(tries.values())) == (0, {2})
    batch.assert_answered(len(failures))


@pytest.mark.parametrize("reply", [*BUSY, *UNCLEAR, (401, "no"), (307, "")])
def test_a_server_that_stays_down_stops_the_run_and_leaves_no_result(batch, mock, reply):
    batch.write(numbered(200))
    mock.answer = lambda body: echo(body) if body["prompt"] == "q0" else reply
    assert batch.run("--patience", 0.05, "--concurrency", 1) == 1
    assert ("199 left" in batch.said, len(mock.bodies) < 10) == (True, True)
    batch.assert_answered(1)


@pytest.mark.parametrize(("status", "message"), [(500, "Line 2 is left for a later run"), (503, "Nothing was answ")])
def test_lines_that_always_fail_hold_up_no_others(batch, mock, status, message):
    batch.write(numbered(30))
    mock.answer = lambda body: (status, "no") if body["prompt"] in ("q1", "q2") else echo(body)
    assert (batch.run("--patience", 1, "--concurrency", 8), len(batch.results())) == (1, 28)
    assert message in batch.said
    mock.answer = echo
    assert batch.run() == 0
    batch.assert_answered(30)


def test_memory_does_not_grow_with_the_file(batch):
    def peak(count):
        batch.write(request(f"{n:0>2000}", "/elsewhere") for n in range(count))
        batch.output.unlink(missing_ok=True)
        tracemalloc.start()
        try:
            assert (batch.run(), f"{count:,} failed" in batch.said) == (2, True)
            assert batch.run() == 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) + 200_000 > peak(3000)
