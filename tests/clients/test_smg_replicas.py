"""Prefill and decode workers with replicas, behind an SMG gateway that names a replica of each."""

import pytest

from tests.support.fleet import Fleet

FLAGS = ["--served-model-name", "m", "--max-total-tokens", 256, "--dp-size", 2]
REQUESTS = 24  # rooms are random, and half of them are the named replica's by chance
BODY = {"model": "m", "input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with Fleet(tiny_model, FLAGS, [[]], [[]]) as fleet:
        yield fleet


def received(member):
    return [load["total_received_reqs"] for load in member.server.http.get("/v1/loads").json()["loads"]]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_peer_requests_reach_matching_replicas(fleet, protocol):
    in_turns = [[count + REQUESTS // 2 for count in received(member)] for member in fleet.members]
    with fleet.gateway(protocol, "--dp-aware", "--policy", "round_robin", "--disable-retries", replicas=2) as (http, _):
        for _ in range(REQUESTS):
            response = http.post("/generate", json=BODY)
            assert response.status_code == 200, response.text
    if protocol == "http":  # over gRPC the room decides
        assert list(map(received, fleet.members)) == in_turns
    for member in fleet.members:
        member.assert_nothing_is_held()
