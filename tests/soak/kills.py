"""Kills, stops and freezes prefill and decode workers under load: `python -m tests.soak.kills --seconds 300`.

It fails if a request goes unanswered, an answer changes, a page leaks, or a worker that is back serves nobody.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np

from tests.support.checkpoints import write_tiny_llama
from tests.support.fleet import Fleet
from tests.support.gateway import is_ready
from tests.support.server import Server, wait_until

FLAGS = [
    *("--served-model-name", "m", "--threads", 1),
    *("--max-running-requests", 8, "--max-total-tokens", 1024, "--chunked-prefill-size", 64),
]
PREFILLS = [["--optimistic-prefill-attempts", attempts] for attempts in (2, 0)]
DECODES = [["--disaggregation-decode-allocation-policy", policy] for policy in ("early", "prefill_complete")]
GATEWAY_FLAGS = [
    *("--policy", "round_robin", "--disable-circuit-breaker"),
    *("--health-check-interval-secs", 1, "--health-success-threshold", 1),
]
FAULTS = ("kill", "stop", "kill", "freeze")
CLIENTS = 12
NOTICE_SECONDS = 15  # within which a lost peer's requests must end
REPLY_SECONDS = 60
BODIES = [
    {
        "model": "m",
        "input_ids": [*range(500, 500 + shared), *range(900 + own, 900 + 2 * own)],
        "sampling_params": {"temperature": 0, "max_new_tokens": new} | rule,
        "return_logprob": True,
    }
    for shared, own, new, rule in itertools.product((0, 64), (1, 40, 250), (1, 80), ({}, {"regex": "[a-z ]{900}"}))
]


def answer_in(reply):
    meta = (reply[0] if isinstance(reply, list) else reply)["meta_info"]
    return [(np.float32(score), int(token)) for score, token, *_ in meta["output_token_logprobs"]]


class Round:
    """One fault. Half of the clients go through a gateway; the rest call both workers, and so see each one's reply."""

    def __init__(self, fleet, gateways, expected, outcomes, rng):
        self._fleet, self._gateways, self._expected = fleet, gateways, expected
        self._outcomes, self._rng = outcomes, rng
        self._served = Counter()
        self._victim = None
        self._done = False

    async def run(self, victim, fault):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(timeout=None, limits=limits, trust_env=False)
        async with self._http, asyncio.TaskGroup() as tasks:
            for ask in [self._ask_both, self._ask_gateway] * (CLIENTS // 2):
                tasks.create_task(self._client(ask))
            await self._until_it_serves(victim)
            await asyncio.sleep(self._rng.random())
            self._victim = victim
            await {"kill": self._kill, "stop": self._stop, "freeze": self._freeze}[fault](victim)
            await self._until_it_serves(victim)
            self._done = True

    async def _until_it_serves(self, member):
        enough = self._served[member] + 3
        async with asyncio.timeout(REPLY_SECONDS):
            while self._served[member] < enough:
                await asyncio.sleep(0.02)

    async def _kill(self, victim):
        victim.assert_no_errors()
        await asyncio.to_thread(victim.kill)
        await asyncio.to_thread(victim.start)

    async def _stop(self, victim):
        victim.server.process.terminate()
        assert await asyncio.to_thread(victim.server.wait) == 0
        await self._kill(victim)

    async def _freeze(self, victim):
        """A frozen worker's sockets stay open, so only its silence gives it away."""
        others = [member.server for member in self._fleet.members if member.role != victim.role]
        marks = [len(server.log) for server in others]
        victim.server.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(NOTICE_SECONDS)
        logs = ["".join(server.log[mark:]) for server, mark in zip(others, marks, strict=True)]
        victim.server.process.send_signal(signal.SIGCONT)
        assert any("has not answered" in log for log in logs), "nobody noticed a frozen worker"

    async def _client(self, ask):
        while not self._done:
            index = self._rng.randrange(len(BODIES))
            body = BODIES[index] | {"stream": self._rng.random() < 0.5}
            try:
                async with asyncio.timeout(REPLY_SECONDS):
                    answer = await ask(body)
            except TimeoutError as error:
                error.add_note(await self._whereabouts())
                raise
            if answer is None:
                await asyncio.sleep(0.1)
            else:
                assert answer == self._expected[index], "an answer changed"
                self._outcomes["answered as by one server"] += 1

    async def _whereabouts(self):
        """Shows whether a worker or a gateway has kept an unanswered request."""
        lines = [f"struck: {self._victim and self._victim.port}"]
        for member in self._fleet.members:
            lists = (await self._http.get(f"http://127.0.0.1:{member.port}/requests?limit=20", timeout=10)).json()[
                "lists"
            ]
            old = [req for each in lists for req in each["requests"] if req["age"] > NOTICE_SECONDS]
            lines.append(f"{member.role} worker {member.port}: {old}")
        return "\n".join(lines)

    async def _ask_gateway(self, body):
        protocol, gateway = self._rng.choice(list(self._gateways.items()))
        body["stream"] &= protocol == "http"  # the last frame is whole only there
        try:
            return await self._generate(gateway.base_url.join("/generate"), body, f"the {protocol} gateway")
        except httpx.RemoteProtocolError:
            assert self._victim and body["stream"]
            self._outcomes["a gateway cut a stream short"] += 1

    async def _ask_both(self, body):
        """Like a gateway, gives up on the prefill worker once decode has failed, but never the reverse."""
        prefill, decode = self._rng.choice(self._fleet.prefills), self._rng.choice(self._fleet.decodes)
        room = self._rng.getrandbits(62)
        body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port, "bootstrap_room": room}
        async with asyncio.TaskGroup() as tasks:
            prefilling = tasks.create_task(self._ask_worker(prefill, decode, body))
            if (answer := await self._ask_worker(decode, prefill, body)) is None:
                prefilling.cancel()
            else:
                self._served.update([prefill, decode])
        return answer

    async def _ask_worker(self, member, peer, body):
        try:
            answer = await self._generate(f"http://127.0.0.1:{member.port}/generate", body, f"a {member.role} worker")
        except httpx.TransportError:
            assert member is self._victim, "a living worker dropped a request"
            self._outcomes["called the lost worker"] += 1
            return None
        assert answer is not None or self._victim in (member, peer), "a bystander failed"
        return answer

    async def _generate(self, url, body, who):
        response = await self._http.post(url, json=body)
        status, text = response.status_code, response.text
        if status == 200:
            frames = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
            reply = json.loads(frames[-1] if body["stream"] else text)
            reason = (reply[0] if isinstance(reply, list) else reply).get("meta_info", {}).get("finish_reason")
            if reason and "abort" not in str(reason):
                return answer_in(reply)
            assert reason or "error" in reply, f"{who} ended a reply with no cause: {text[-500:]}"
        assert self._victim and (status == 200 or status >= 500), f"{who} gave {status}: {text[-500:]}"
        self._outcomes[f"{who} gave an error"] += 1
        return None


def soak(model, faults, size=2, protocols=("http", "grpc")):
    """Applies each fault to one worker of each kind. Returns the counts of outcomes."""
    outcomes, rng = Counter(), random.Random(0)
    with Server(model, *FLAGS) as single:
        expected = [answer_in(single.generate(**body)) for body in BODIES]
    with Fleet(model, FLAGS, PREFILLS[:size], DECODES[:size]) as fleet, ExitStack() as stack:
        gateways = {each: stack.enter_context(fleet.gateway(each, *GATEWAY_FLAGS))[0] for each in protocols}
        for fault, members in ((fault, kind) for fault in faults for kind in (fleet.prefills, fleet.decodes)):
            victim = rng.choice(members)
            asyncio.run(Round(fleet, gateways, expected, outcomes, rng).run(victim, fault))
            outcomes[f"faults: {fault} {victim.role}"] += 1
            for member in fleet.members:  # now, since a later kill would take the evidence with it
                member.assert_nothing_is_held()
            wait_until(lambda: all(is_ready(gateway, len(fleet.members)) for gateway in gateways.values()))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--faults", nargs="+", choices=sorted(set(FAULTS)), default=FAULTS)
    args = parser.parse_args()
    end = time.monotonic() + args.seconds
    faults = itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(args.faults))
    with tempfile.TemporaryDirectory() as folder:
        outcomes = soak(write_tiny_llama(Path(folder)), faults)
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:>9,} {outcome}")


if __name__ == "__main__":
    main()
