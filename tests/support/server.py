"""A real server in a process of its own, on a free loopback port."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

TIMEOUT = 120  # seconds; only a broken test waits this long


def serve_command(model, *flags, python_flags=(), program=()):
    """`program` stands in for this environment's `headrace`."""
    program = program or (sys.executable, *python_flags, "-m", "headrace")
    return list(map(str, [*program, "serve", "--model-path", model, *flags]))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def freeze(pid):
    """Stops a process. Its threads run on for a moment after the signal is sent, so this waits for all of them."""
    os.kill(pid, signal.SIGSTOP)
    states = ["ps", "-L", "-o", "stat=", "-p", str(pid)] if sys.platform == "linux" else ["ps", "-o", "stat=", str(pid)]
    wait_until(lambda: all(state.startswith("T") for state in subprocess.check_output(states, text=True).split()))


def events(response):
    """The JSON frames of a stream, which must end in exactly one `[DONE]`."""
    payloads = (line.removeprefix("data: ") for line in response.iter_lines() if line and not line.startswith(":"))
    for payload in payloads:
        if payload == "[DONE]":
            assert list(payloads) == []
            return
        yield json.loads(payload)
    raise AssertionError("the stream ended without [DONE]")


class Server:
    """Use it as a context manager. `key` is sent with every request."""

    def __init__(self, model, *flags, key=None, python_flags=(), program=()):
        command = serve_command(model, "--port", 0, *flags, python_flags=python_flags, program=program)
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.log = []
        self._reader = threading.Thread(target=lambda: [self.log.append(line) for line in self.process.stdout])
        self._reader.start()
        try:
            wait_until(lambda: self._announced() or not self._reader.is_alive())
            assert self._announced(), "".join(self.log)
        except BaseException:
            self.process.kill()
            raise
        self.url = self._announced()[1]
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.wait()
        finally:
            self.process.kill()
            self.process.stdout.close()

    def wait(self):
        """Wait for the process to exit, and return its status."""
        status = self.process.wait(TIMEOUT)
        self._reader.join()
        return status

    def post(self, path, body):
        """Unlike httpx, this sends NaN and lone surrogates as Python's other clients do."""
        return self.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

    def generate(self, **body):
        response = self.post("/generate", body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def stream(self, path="/generate", **body):
        """Yield an iterator of frames. Leaving early drops the connection."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            frames = events(response)  # held here, because dropping it would close the connection
            yield frames

    def load(self):
        return self.http.get("/v1/loads").json()["loads"][0]

    def metrics(self):
        """Return a function that sums the series with a given name and labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]

        def read(name, **labels):
            found = [s.value for s in samples if s.name == f"sglang:{name}" and labels.items() <= s.labels.items()]
            assert found, f"there is no series {name} with {labels}"
            return sum(found)

        return read

    def assert_healthy(self):
        """An ordinary request succeeds, every list is empty, no KV is held, and nothing has logged an error."""
        reply = self.generate(input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 2, "ignore_eos": True})
        assert len(reply["output_ids"]) == 2
        wait_until(lambda: not any(self.load()["queues"].values()) and self.load()["num_used_tokens"] == 0)
        metric = self.metrics()
        assert metric("kv_available_tokens") + metric("kv_evictable_tokens") == metric("max_total_num_tokens")
        assert not [line for line in self.log if "ERROR" in line or "Traceback" in line]

    def _announced(self):
        return re.search(r"Serving .* at (http://[^\s\"]+)", "".join(self.log))
