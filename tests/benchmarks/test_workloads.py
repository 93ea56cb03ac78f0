import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmarks.compare import rate_rows
from headrace.bench.errors import BenchmarkError
from headrace.bench.load import measure
from headrace.bench.workloads import WORKLOADS


class Completions(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "m"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        drawn = min(body["max_tokens"], self.server.stops_after)
        self.reply(
            {
                "choices": [{"finish_reason": "length"}],
                "usage": {"prompt_tokens": len(body["prompt"]), "completion_tokens": drawn},
            }
        )

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Recorder(HTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Completions)
        self.url, self.bodies, self.stops_after = f"http://127.0.0.1:{self.server_port}", [], 1000


@pytest.fixture
def server():
    with Recorder() as recorder:
        threading.Thread(target=recorder.serve_forever, args=(0.01,)).start()
        yield recorder
        recorder.shutdown()


@pytest.mark.parametrize(
    ("name", "requests", "prompt", "output", "prefixes", "rated"),
    [
        ("solo", 2, 16, 192, 2, 384),
        ("batch", 32, 64, 96, 32, 3072),
        ("prefill", 2, 2048, 1, 2, 4096),
        ("agents", 32, 1056, 48, 1, 1536),
    ],
)
def test_each_workload_does_its_stated_work(server, name, requests, prompt, output, prefixes, rated):
    measure(server.url, WORKLOADS[name])
    _warm_up, *bodies = server.bodies
    work = [(len(body["prompt"]), body["max_tokens"], body["temperature"], body["ignore_eos"]) for body in bodies]
    assert work == [(prompt, output, 0, True)] * requests
    assert len({tuple(body["prompt"][:1024]) for body in bodies}) == prefixes
    assert WORKLOADS[name].rated_tokens == rated


def test_a_server_that_does_less_work_fails_the_run(server):
    server.stops_after = 100
    with pytest.raises(BenchmarkError, match="asked for 192"):
        measure(server.url, WORKLOADS["solo"])


def test_the_ratio_is_of_medians():
    rates = {"solo": {"Headrace": [90, 10, 100], "llama-server": [60, 500, 50]}}
    assert rate_rows(rates) == ["| `solo`, tokens/s | 90.0 | 60.0 | 1.50x |"]
