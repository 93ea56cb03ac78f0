"""Two prefill and two decode workers behind the SMG gateway, beside one server behind the same gateway.

The default run has a tiny model, and a decode worker for each allocation policy. `make test-clients` adds real weights.
Logprobs are float32, and are compared as such: the gateway prints them in its own way.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from tests.api.grpc.worker import Worker
from tests.support.fleet import Fleet
from tests.support.gateway import gateway
from tests.support.server import TIMEOUT, events, wait_until

FLAGS = ["--served-model-name", "m", "--max-total-tokens", 4096, "--threads", 1]
SCHEMA = '{"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": false}'
CASES = [  # the prompt's length falls before, on and after the edges of pages and chunks
    (1, {}),
    (15, {"max_new_tokens": 1}),
    (16, {"regex": "[a-c]{3} [0-9]{4}"}),
    (17, {"json_schema": SCHEMA}),
    (64, {"ebnf": 'root ::= "(" root ")" | "x"'}),
    (65, {"regex": "y"}),
    (150, {"frequency_penalty": 1.5, "repetition_penalty": 1.3}),
    (300, {"regex": "red green blue"}),
]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("tiny_model", "early", "prefill_complete"), id="tiny"),
        pytest.param(("smollm", "early", "early"), id="early", marks=pytest.mark.clients),
        pytest.param(("smollm", *["prefill_complete"] * 2), id="prefill_complete", marks=pytest.mark.clients),
    ],
)
def servers(request):
    model = request.getfixturevalue(request.param[0])
    policies = [["--disaggregation-decode-allocation-policy", policy] for policy in request.param[1:]]
    prefills = [[*policies[0], "--chunked-prefill-size", 64], [*policies[1], "--optimistic-prefill-attempts", 2]]
    with Fleet(model, FLAGS, prefills, policies) as fleet, Worker(model, *FLAGS) as single:
        yield fleet, single


@pytest.fixture(scope="module", params=["http", "grpc"])
def setup(request, servers):
    fleet, single = servers
    url = single.url if request.param == "http" else f"grpc://{single.address}"
    with ExitStack() as stack:
        split, _ = stack.enter_context(fleet.gateway(request.param, "--policy", "round_robin"))
        whole, _ = stack.enter_context(gateway(1, "--worker-urls", url, "--worker-wedge-secs", TIMEOUT))
        yield SimpleNamespace(protocol=request.param, fleet=fleet, single=single, split=split, whole=whole)


@pytest.fixture(autouse=True)
def nothing_is_left(setup):
    yield
    for member in setup.fleet.members:
        member.assert_nothing_is_held()


def generate_body(length, sampling):
    ids = [300 + 37 * position % 9000 for position in range(length)]
    sampling = {"temperature": 0, "max_new_tokens": 12} | sampling
    return {"model": "m", "input_ids": ids, "sampling_params": sampling, "return_logprob": True}


def frames(http, path, body):
    with http.stream("POST", path, json=body) as response:
        assert response.status_code == 200, response.read()
        if body.get("stream"):
            return list(events(response))
        response.read()
        return reply if isinstance(reply := response.json(), list) else [reply]


def scores(entries):
    return [(np.float32(score), int(token)) for score, token, *_ in entries if score is not None]


def generated(http, body, cumulative=True):
    """Over gRPC, the gateway gives each frame only its own logprobs, and repeats the last frame's at the end."""
    *earlier, last = frames(http, "/generate", body)
    parts = [last] if cumulative or not body["stream"] else earlier
    entries = [entry for frame in parts for entry in frame["meta_info"]["output_token_logprobs"] or ()]
    return last["text"], last["meta_info"]["finish_reason"]["type"], scores(entries)


def chatted(http, body):
    """Each choice's text, logprobs and finish reason, however a stream was cut into frames."""
    answers = {}
    for choice in (choice for frame in frames(http, "/v1/chat/completions", body) for choice in frame["choices"]):
        text, logprobs, reason = answers.get(choice["index"], ("", [], None))
        text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            logprobs += [(each["token"], np.float32(each["logprob"])) for each in (entry, *entry["top_logprobs"])]
        answers[choice["index"]] = text, logprobs, choice.get("finish_reason") or reason
    return answers


@pytest.mark.parametrize("stream", [False, True])
def test_tokens_and_logprobs_equal_a_single_servers(setup, stream):
    bodies = [generate_body(*case) | {"stream": stream} for case in CASES]
    before = [member.server.load()["total_received_reqs"] for member in setup.fleet.members]
    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = list(pool.map(lambda body: generated(setup.split, body, setup.protocol == "http"), bodies * 2))
    assert answers == [generated(setup.single.http, body) for body in bodies] * 2
    assert all(logprobs for *_, logprobs in answers)
    for member, count in zip(setup.fleet.members, before, strict=True):
        assert member.server.load()["total_received_reqs"] == count + len(bodies)
    for member in setup.fleet.decodes:
        assert member.server.metrics()("realtime_tokens_total", mode="prefill_compute") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 1, "seed": 7}, {"temperature": 0, "n": 2, "regex": "[A-Z][a-z]{200}"}],
    ids=["greedy", "seeded", "samples"],
)
def test_chat_equals_a_single_servers(setup, stream, fields):
    if "seed" in fields and setup.protocol == "grpc":
        pytest.skip("the gateway sends no seed over gRPC")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": "m", "messages": messages, "max_tokens": 6, "logprobs": True, "top_logprobs": 3} | fields
    answers = chatted(setup.split, body | {"stream": stream})
    assert answers == chatted(setup.whole, body | {"stream": stream})
    assert len(answers) == fields.get("n", 1) and all(map(all, answers.values()))


def test_the_prompts_logprobs_come_from_the_prefill_worker(setup):
    body = generate_body(70, {}) | {"logprob_start_len": 0}
    split, whole = (frames(http, "/generate", body)[0]["meta_info"] for http in (setup.split, setup.whole))
    assert len(whole["input_token_logprobs"]) == 70
    assert scores(split["input_token_logprobs"]) == scores(whole["input_token_logprobs"])


def test_a_refusal_reaches_the_client(setup):
    for body, cause in (generate_body(5000, {}), "context length"), (generate_body(5, {"regex": "("}), "regex"):
        response = setup.split.post("/generate", json=body)
        assert response.status_code == 400 and cause in response.text, response.text


def test_a_client_that_leaves_frees_both_workers(setup):
    body = generate_body(40, {"max_new_tokens": 4000, "ignore_eos": True}) | {"stream": True}
    with setup.split.stream("POST", "/generate", json=body) as response:
        next(response.iter_lines())
    wait_until(lambda: not any(member.server.running() for member in setup.fleet.members))
