"""Overloads a real server with clients that leave: `python -m tests.soak.overload --seconds 600`.

It fails if a request goes unanswered, a bystander's answer changes, memory grows or anything is left behind.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import httpx

from tests.support.checkpoints import write_tiny_llama
from tests.support.server import TIMEOUT, Server

CLIENTS = 32
FLAGS = [
    *("--max-running-requests", 8, "--max-queued-requests", 12, "--max-total-tokens", 1024),
    *("--chunked-prefill-size", 64, "--enable-priority-scheduling", "--default-priority-value", 0),
]
MAX_GROWTH_MIB = 16
# A run proves nothing unless the server was overloaded and still served requests to their end.
REQUIRED_OUTCOMES = ("refused with 503", "answered", "streamed", "bystander unchanged")
PREFIX = list(range(500, 564))
BYSTANDERS = [
    {"input_ids": [*PREFIX, 7], "sampling_params": {"temperature": 0}},
    {"input_ids": [9] * 150, "sampling_params": {"sampling_seed": 5, "top_p": 0.9, "frequency_penalty": 0.3}},
    {"input_ids": PREFIX[:40], "sampling_params": {"sampling_seed": 6, "regex": "[a-z ]{150}"}},
]


class Overload:
    def __init__(self, http, seconds):
        self.outcomes = Counter()
        self._http = http
        self._seconds = seconds
        self._end = None

    async def run(self):
        alone = [await self._bystander_answer(body) for body in BYSTANDERS]
        assert all(alone), "the idle server refused a request"
        self._end = time.monotonic() + self._seconds
        async with asyncio.TaskGroup() as tasks:
            for seed in range(CLIENTS):
                tasks.create_task(self._client(random.Random(seed)))
            for body, expected in zip(BYSTANDERS, alone, strict=True):
                tasks.create_task(self._bystander(body, expected))
            tasks.create_task(self._operator(random.Random(CLIENTS)))

    def _is_on(self):
        """A slow machine gets extra time to reach the required outcomes, within the same overall timeout."""
        extra = TIMEOUT / 2 if missing_outcomes(self.outcomes) else 0
        return time.monotonic() < self._end + extra

    async def _bystander(self, body, expected):
        while self._is_on():
            if answer := await self._bystander_answer(body):
                assert answer == expected, "a bystander's answer changed"
                self.outcomes["bystander unchanged"] += 1

    async def _bystander_answer(self, body):
        sampling = body["sampling_params"] | {"max_new_tokens": 40, "ignore_eos": True}
        body = body | {"sampling_params": sampling, "return_logprob": True, "priority": 20}
        reply = await self._generate(body)
        return reply and reply["meta_info"]["output_token_logprobs"]

    async def _operator(self, rng):
        while self._is_on():
            await asyncio.sleep(2 * rng.random())
            await self._post("/pause_generation", {"mode": rng.choice(["retract", "in_place"])})
            await self._http.post("/flush_cache")
            await self._post("/continue_generation", {})
            assert (await self._http.get("/health")).status_code == 200
            assert (await self._http.get("/metrics")).status_code == 200
            self.outcomes["pause"] += 1

    async def _client(self, rng):
        while self._is_on():
            behave = rng.choice(
                [self._wait, self._read_stream, self._drop_stream, self._give_up, self._abort, self._chat]
            )
            await behave(rng, _random_body(rng))

    async def _wait(self, rng, body):
        if reply := await self._generate(body):
            assert reply["meta_info"]["finish_reason"]["type"] in ("length", "stop")
            self.outcomes["answered"] += 1

    async def _read_stream(self, rng, body, frames=None):
        async with self._http.stream("POST", "/generate", json=body | {"stream": True}) as response:
            if await self._was_refused(response):
                return
            lines = []
            async for line in response.aiter_lines():
                lines += [line.removeprefix("data: ")] * line.startswith("data: ")
                if len(lines) == frames:
                    self.outcomes["dropped a stream"] += 1
                    return
        *reasons, last = [json.loads(line)["meta_info"]["finish_reason"] for line in lines[:-1]]
        assert lines[-1] == "[DONE]" and last and not any(reasons), "a stream did not end exactly once"
        assert last.get("status_code") in (None, 503), last
        self.outcomes["stream ended by 503" if last.get("status_code") else "streamed"] += 1

    async def _drop_stream(self, rng, body):
        await self._read_stream(rng, body, frames=rng.randint(1, 3))

    async def _give_up(self, rng, body):
        """Closes the socket itself: cancelling a pooled client's request can leave its connection behind."""
        url, data = self._http.base_url, json.dumps(body).encode()
        _, writer = await asyncio.open_connection(url.host, url.port)
        request = b"POST /generate HTTP/1.1\r\nHost: soak\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        writer.write(request[: rng.choice([len(request), len(request), len(request) - 9])])
        await asyncio.sleep(rng.random() / 5)
        writer.close()
        with suppress(ConnectionError):
            await writer.wait_closed()
        self.outcomes["gave up"] += 1

    async def _abort(self, rng, body):
        waiting = asyncio.create_task(self._generate(body))
        await asyncio.sleep(rng.random() / 5)
        await self._post("/abort_request", {"rid": body["rid"]})
        if reply := await waiting:
            self.outcomes[f"aborted, ended by {reply['meta_info']['finish_reason']['type']}"] += 1

    async def _chat(self, rng, body):
        session = await self._post("/open_session", {"capacity_of_str_len": 1, "streaming": True})
        for _ in range(2):
            await self._wait(rng, _random_body(rng) | {"session_params": {"id": session.json()}})
        await self._post("/close_session", {"session_id": session.json()})

    async def _generate(self, body):
        response = await self._http.post("/generate", json=body)
        return None if await self._was_refused(response) else response.json()

    async def _was_refused(self, response):
        if response.status_code == 200:
            return False
        assert (response.status_code, "retry-after" in response.headers) == (503, True), await response.aread()
        self.outcomes["refused with 503"] += 1
        await asyncio.sleep(0.1)
        return True

    async def _post(self, path, body):
        return (await self._http.post(path, json=body)).raise_for_status()


def missing_outcomes(outcomes):
    return [outcome for outcome in REQUIRED_OUTCOMES if not outcomes[outcome]]


def _random_body(rng):
    sampling = {"max_new_tokens": rng.choice([1, 10, 40, 150]), "ignore_eos": True}
    sampling |= rng.choice([{}, {}, {"stop": "the"}, {"regex": f"[0-9]{{{rng.randint(1, 40)}}}"}])
    return {
        "rid": uuid4().hex,
        "input_ids": PREFIX[: rng.choice([0, 30, 64])] + rng.choices(range(300, 20_000), k=rng.randint(1, 150)),
        "sampling_params": sampling,
        "priority": rng.choice([0, 0, 5, 20, 40]),
        "return_logprob": rng.random() < 0.2,
    }


async def _watch_memory(pid, samples, every):
    while True:
        await asyncio.sleep(every)
        samples.append(int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024)


def soak(model, seconds):
    """Returns what happened to the requests, and resident MiB in the second and in the last fifth of the run."""

    async def run(server):
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=limits, trust_env=False) as http:
            watching = asyncio.create_task(_watch_memory(server.process.pid, samples, seconds / 100))
            # A low priority may starve for as long as the overload lasts, but no longer.
            async with asyncio.timeout(seconds + TIMEOUT):
                await (overload := Overload(http, seconds)).run()
            watching.cancel()
            return overload.outcomes

    samples = []
    with Server(model, *FLAGS) as server:
        outcomes = asyncio.run(run(server))
        server.assert_healthy()
        metric = server.metrics()
        assert metric("num_running_reqs", priority="") == metric("scheduler_queue_pressure") == 0
        outcomes["retracted"] = int(metric("num_retracted_requests_total"))
    fifth = max(len(samples) // 5, 1)
    return outcomes, statistics.median(samples[fifth : 2 * fifth]), statistics.median(samples[-fifth:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--model", help="a folder or a hub id (a tiny random model, which serves the most requests)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes, early, late = soak(args.model or write_tiny_llama(Path(folder)), args.seconds)
    for outcome, count in outcomes.most_common():
        print(f"{count:>9,} {outcome}")
    print(f"Resident memory went from {early:.0f} to {late:.0f} MiB.")
    assert not missing_outcomes(outcomes), f"the run never saw {missing_outcomes(outcomes)}"
    assert late - early < MAX_GROWTH_MIB, "memory grew"


if __name__ == "__main__":
    main()
