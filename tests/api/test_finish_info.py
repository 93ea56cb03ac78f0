"""What a finished reply reports about weight versions and speculative decoding, in every dialect."""

import json

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from headrace.core.messages import (
    ABORTED_ON_REQUEST,
    DraftCounts,
    FinishInfo,
    ReachedLength,
    Stopped,
    Timings,
    WeightSpan,
)
from headrace.core.sampling import StopMatch
from headrace.core.snapshot import Totals
from tests.api.dialects import BODIES, exchange
from tests.service.scripted import IDLE

pytestmark = pytest.mark.anyio

SPANS = [WeightSpan("1", 0, 2), WeightSpan("2", 2, 4)]
PROMPT_SPANS = [WeightSpan("0", 0, 1)]
FINISH_INFO = FinishInfo(ReachedLength(4), SPANS, Timings(0, 0, 0), PROMPT_SPANS)
TOKENS = [504, 3575, 282, 4649]


def version_fields(path, response):
    """Returns the object that holds the weight versions, from a reply or from a stream's final frame."""
    frames = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    reply = frames[-2 if path == "/v1/messages" else -1] if frames else response.json()
    if path == "/v1/responses":
        return reply.get("response", reply)
    return reply["meta_info" if path == "/generate" else "metadata"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
async def test_every_finish_reports_its_weight_spans_and_latest_version(connect, path, stream):
    http, engine = connect()
    expected = {"weight_version": "2", "weight_versions": SPANS, "prefill_weight_versions": PROMPT_SPANS}
    for reason in (ReachedLength(4), Stopped(4649), Stopped(StopMatch("capital", 4, 11)), ABORTED_ON_REQUEST):
        body = BODIES[path] | {"stream": stream}
        response, _ = await exchange(http, engine, path, body, TOKENS, replace(FINISH_INFO, reason=reason))
        assert to_builtins(expected).items() <= version_fields(path, response).items()


async def test_speculation_is_reported_where_sglang_reports_it(connect):
    http, engine = connect(speculative_algorithm="NGRAM")
    finish = replace(FINISH_INFO, drafts=DraftCounts(steps=2, proposed=4, accepted=1))
    response, _ = await exchange(http, engine, "/generate", BODIES["/generate"], TOKENS, finish)
    assert {name: value for name, value in response.json()["meta_info"].items() if name.startswith("spec_")} == {
        "spec_accept_length": 2.0,
        "spec_accept_rate": 0.25,
        "spec_verify_ct": 2,
        "spec_num_correct_drafts": 1,
        "spec_num_proposed_drafts": 4,
    }
    engine.snapshot = replace(IDLE, totals=Totals(verify_steps=2, proposed_drafts=4, accepted_drafts=1))
    await http.post("/continue_generation")
    assert (await http.get("/v1/loads")).json()["loads"][0]["speculative"] == {
        "accept_length": 1.5,
        "accept_rate": 0.25,
    }
    info = (await http.get("/server_info")).json()
    assert info["speculative_algorithm"] == "NGRAM" and info["internal_states"][0]["avg_spec_accept_length"] == 1.5
    lines = (await http.get("/metrics")).text.splitlines()
    series = {line.partition("{")[0]: float(line.split()[-1]) for line in lines if line.startswith("sglang:spec_")}
    assert series == {
        "sglang:spec_accept_length": 1.5,
        "sglang:spec_accept_rate": 0.25,
        "sglang:spec_verify_calls_total": 2,
    }


async def test_features_that_are_off_add_nothing(connect):
    http, engine = connect()
    response, _ = await exchange(http, engine, "/generate", BODIES["/generate"], TOKENS, ReachedLength(4))
    assert not [name for name in response.json()["meta_info"] if name.startswith(("spec_", "prefill_"))]
    assert not {"speculative", "lora"} & (await http.get("/v1/loads")).json()["loads"][0].keys()
