import statistics
import threading
from dataclasses import replace
from itertools import pairwise

import pytest

from headrace.clients.bench.client import Client
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.load import measure, run
from headrace.clients.bench.workloads import WORKLOADS, Workload

SMALL = Workload(requests=6, clients=3, own_prompt=4, output=2)


@pytest.mark.parametrize(
    ("name", "requests", "prompt", "output", "prefixes", "rated"),
    [
        ("solo", 2, 16, 192, 2, 384),
        ("batch", 32, 64, 96, 32, 3072),
        ("prefill", 2, 2048, 1, 2, 4096),
        ("agents", 32, 1056, 48, 1, 1536),
    ],
)
def test_each_workload_does_its_stated_work(mock, name, requests, prompt, output, prefixes, rated):
    measure(mock.url, WORKLOADS[name])
    _warm_up, *bodies = mock.bodies
    work = [(len(body["prompt"]), body["max_tokens"], body["temperature"], body["ignore_eos"]) for body in bodies]
    assert work == [(prompt, output, 0, True)] * requests
    assert len({tuple(body["prompt"][:1024]) for body in bodies}) == prefixes
    assert WORKLOADS[name].rated_tokens == rated


def test_a_server_that_does_less_work_fails_a_strict_measurement(mock):
    mock.stops_after = 100
    with pytest.raises(BenchmarkError, match="asked for 192"):
        measure(mock.url, WORKLOADS["solo"])


def test_each_request_can_have_fields_of_its_own(mock):
    measure(mock.url, SMALL, fields=lambda index: {"model": f"adapter{index}"})
    assert sorted(body["model"] for body in mock.bodies[1:]) == [f"adapter{index}" for index in range(6)]


def test_exactly_as_many_requests_as_clients_are_in_flight(mock):
    together, seen = threading.Barrier(3, timeout=60), set()
    mock.before_reply = lambda _: (together.wait(), seen.add(len(mock.bodies) - len(ended)))
    ended = []
    assert len(run(Client(mock.url), SMALL, on_end=lambda: ended.append(None)).replies) == 6
    assert max(seen) == 3


def test_at_a_rate_latency_counts_from_when_a_request_was_due(mock):
    workload = replace(SMALL, clients=1, request_rate=1000)
    outcome = run(Client(mock.url), workload)
    assert [asked - outcome.started for asked, _ in outcome.replies] == pytest.approx(workload.arrivals(), abs=1e-6)
    assert all(reply.ended > asked for asked, reply in outcome.replies)


def test_arrivals_are_a_seeded_poisson_process():
    workload = replace(SMALL, requests=5000, request_rate=4)
    gaps = [later - earlier for earlier, later in pairwise(workload.arrivals())]
    assert (statistics.mean(gaps), statistics.pstdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)
    assert workload.arrivals() == workload.arrivals() != replace(workload, seed=1).arrivals()
