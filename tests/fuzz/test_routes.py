"""No request gives a 500, hangs or harms a bystander. `HEADRACE_FUZZ_EXAMPLES` makes the search longer."""

import json
import os
import re
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.api.http.app import OPERATIONS
from tests.fuzz.bodies import INTS, JUNK, TEXTS, bodies_for, mostly, record, without_places
from tests.support.adapters import write_adapter
from tests.support.server import Server, events

EXAMPLES = int(os.environ.get("HEADRACE_FUZZ_EXAMPLES", 200))
BYSTANDER = {
    "text": "The bystander said",
    "rid": "\1bystander",
    "sampling_params": {"max_new_tokens": 20, "sampling_seed": 1, "ignore_eos": True},
    "return_logprob": True,
}
# What makes a request valid, so that the drawn fields get past the first check.
VALID = {
    "/generate": {"text": "Hello"},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 3},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/responses/compact": {"input": "Hello"},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hello"}]},
    "/infill": {"input_prefix": "Hello", "input_suffix": "!"},
    "/v1/score": {"query": "Hello", "items": ["!"], "label_token_ids": [5]},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
    "/open_session": {"capacity_of_str_len": 1},
    "/update_weights_from_tensor": {"serialized_named_tensors": ["AAAA"]},
    "/update_weights_from_distributed": {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]},
    "/update_weight_version": {"new_version": "2"},
    "/get_weights_by_name": {"name": "model.norm.weight"},
    "/load_lora_adapter": {"lora_name": "a"},
    "/unload_lora_adapter": {"lora_name": "a"},
}
# What ends the state that a route may leave behind.
UNDO = {
    "/pause_generation": "/continue_generation",
    "/release_memory_occupation": "/resume_memory_occupation",
    "/begin_weight_update": "/end_weight_update",
}
ABORTING = ("/abort_request", "/pause_generation", "/update_weight_version", "/update_weights_from_disk")
FINAL_EVENTS = ("message_stop", "error", "response.completed", "response.incomplete", "response.failed")
QUERIES = st.dictionaries(
    st.sampled_from(["timeout", "include", "dp_rank", "format", "limit", "order"]), TEXTS.map(ascii) | st.just("nan")
)


@pytest.fixture(scope="module")
def server(tiny_model):
    sizes = ["--context-length", 160, "--max-total-tokens", 512]  # room for the description of a tool
    answers = ["--preferred-sampling-params", '{"max_new_tokens": 16}', "--reasoning-parser", "deepseek-r1"]
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("HF_HUB_OFFLINE", "1")
        server = Server(tiny_model, *sizes, *answers, "--enable-priority-scheduling", "--admin-api-key", "k", key="k")
    with server:
        yield server


@pytest.fixture(scope="module")
def places(tiny_model, tmp_path_factory):
    """The only paths and peers that requests may name. Without an address, no process group is joined or awaited."""
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)
    return {"/update_weights_from_disk": {"model_path": tiny_model}, "/load_lora_adapter": {"lora_path": adapter}}


@pytest.fixture
def bystander(server):
    """Repeats one request for as long as the test runs. It may be aborted on purpose, but never changed."""

    def answer():
        reply = server.generate(**BYSTANDER)
        return reply["meta_info"]["finish_reason"]["type"], reply["meta_info"]["output_token_logprobs"]

    def repeat():
        while not done.wait(0.05):
            answers.append(answer())

    done, answers, (_, alone) = threading.Event(), [], answer()
    thread = threading.Thread(target=repeat)
    thread.start()
    yield answers
    assert thread.is_alive()
    done.set()
    thread.join()
    assert all(scores == (alone[: len(scores)] if reason == "abort" else alone) for reason, scores in answers)
    for session in ("s1", "s2"):
        server.post("/close_session", {"session_id": session})
    server.assert_healthy()


def check(response):
    assert response.status_code < 500, response.text
    if response.text.startswith("event: "):
        last = json.loads(response.text.rpartition("\n\nevent: ")[2].partition("\ndata: ")[2])
        assert last["type"] in FINAL_EVENTS and not re.search('"(api|server)_error"', response.text), response.text
    elif response.headers.get("content-type", "").startswith("text/event-stream"):
        assert not [frame for frame in events(response) if '"status_code": 500' in json.dumps(frame)]


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.paths[0])
def test_any_request_gets_an_answer_or_a_4xx(server, bystander, places, operation):
    path, bodies = operation.paths[0], bodies_for(operation)
    generates = path in ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
    statuses, valid = set(), VALID.get(path, {}) | places.get(path, {})
    server.post("/open_session", {"capacity_of_str_len": 1, "session_id": "s1"})

    @settings(max_examples=EXAMPLES if generates else EXAMPLES // 10, suppress_health_check=list(HealthCheck))
    @given(QUERIES if bodies is None else mostly(bodies.map(lambda drawn: valid | drawn), JUNK.map(without_places)))
    def send(drawn):
        response = server.http.get(path, params=drawn) if bodies is None else server.post(path, drawn)
        if path in UNDO:
            server.post(UNDO[path], {})
        statuses.add(response.status_code)
        check(response)

    send()
    if generates:
        assert {200, 400} <= statuses
    if path not in ABORTING:
        assert "abort" not in [reason for reason, _ in bystander]


def test_no_broken_safetensors_file_is_taken(server, bystander):
    """None of these dimensions matches the model, so every file must be rejected."""
    entries = record(
        dtype=st.sampled_from(["BF16", "F32", "I8", "X"]),
        shape=st.lists(INTS, max_size=2),
        data_offsets=st.tuples(INTS, INTS),
    )
    headers = mostly(st.dictionaries(st.just("model.norm.weight") | TEXTS, mostly(entries), min_size=1, max_size=2))

    @settings(max_examples=EXAMPLES // 4, suppress_health_check=list(HealthCheck))
    @given(headers.map(json.dumps), st.sampled_from([0, 0, 0, -1, 1, 2**31]), st.binary(max_size=20))
    def send(header, error, data):
        body = (len(header) + error).to_bytes(8, "little") + header.encode() + data
        response = server.http.post("/update_weights_from_tensor", content=body)
        assert response.status_code == 400 and response.json()["success"] is False, response.text

    send()
    assert "abort" not in [reason for reason, _ in bystander]
