"""Each request field of SGLang, vLLM and llama-server works, is refused by name, or changes nothing."""

import re
from pathlib import Path

import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.http.app import OPERATIONS
from headrace.service.protocol import unimplemented_fields as tables
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.parsing import unimplemented_fields
from headrace.service.protocol.sampling import SamplingParams
from tests.support.peer_fields import peer_fields

ROOT = Path(__file__).parents[2]
CONTRACTS = {operation.paths[0]: operation.contract for operation in OPERATIONS}
HI = [{"role": "user", "content": "Hi"}]
TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": TIDE}]
CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{route}" for route in ("chat/completions", "completions", "responses", "messages")
)
BODIES = {
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 1}},
    CHAT: {"messages": HI, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": HI, "max_tokens": 1},
    f"{MESSAGES}/count_tokens": {"messages": HI},
    "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [5]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
PEERS = peer_fields()
SHAPES = {route: CONTRACTS[route].body for route in PEERS if route in CONTRACTS} | {
    "Engine.generate": GenerateRequest,
    "Engine.encode": CONTRACTS["/encode"].body,
}


def answer(server, path, **fields):
    response = server.post(path, BODIES.get(path, {}) | fields)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(server, path, **fields):
    response = server.post(path, BODIES.get(path, {}) | fields)
    assert response.status_code == 400, (path, list(fields))
    return response.text


def completed(server, **fields):
    fields = {"max_tokens": 12, "temperature": 0} | fields
    return answer(server, COMPLETIONS, **fields)["choices"][0]["text"]


def prompt_of(server, **fields):
    return answer(server, CHAT, return_prompt_token_ids=True, **fields)["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize("route", PEERS)
def test_every_field_of_the_peers_is_classified(route):
    if route == "sampling_params":
        declared, table = SamplingParams.__struct_fields__, tables.SAMPLING
    else:
        declared, table = getattr(SHAPES[route], "__struct_fields__", ()), unimplemented_fields(SHAPES[route])
    names = {name for fields in PEERS[route].values() for name in fields}
    names -= {"prompt"} if route.startswith("Engine") else set()  # it is their name for `text`
    assert sorted(name for name in names if name not in declared and name not in table) == []


def test_every_field_of_the_grpc_requests_is_known():
    """A newer protocol may add one, which must then be served or refused."""
    messages = (pb.GenerateRequest, pb.SamplingParams, pb.MultimodalInputs, pb.EmbedRequest, pb.AbortRequest)
    assert [len(message.DESCRIPTOR.fields) for message in messages] == [18, 23, 11, 8, 2]


def test_the_manual_names_every_refused_and_ignored_field():
    listed = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/coming-from-sglang.md").read_text(encoding="utf-8")))
    every = [table for table in vars(tables).values() if isinstance(table, tables.UnimplementedFields)]
    assert {name for table in every for name in (*table.refused, *table.ignored)} - listed == set()


def test_a_client_may_send_every_default_of_a_peer(server):
    for route, body in BODIES.items():
        for defaults in PEERS[route].values():
            answer(server, route, **defaults | body)
    answer(server, "/generate", sampling_params=PEERS["sampling_params"]["sglang"] | {"max_new_tokens": 1})


def test_every_refused_field_is_refused_by_name(server):
    for route, shape in SHAPES.items():
        if shape is None or route.startswith("Engine") or route == "/update_weights_from_tensor":
            continue
        for name in unimplemented_fields(shape).refused.keys() - set(shape.__struct_fields__):
            head, *path = name.split(".")
            value = 7
            for key in reversed(path):
                value = {key: value}
            assert f"`{name}`" in refusal(server, route, **{head: value})
    for name in ("grammar", "repeat_penalty", "return_sampling_mask"):
        assert f"`{name}`" in refusal(server, "/generate", sampling_params={name: 7})


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/generate", {"return_sampling_mask": [False, True]}, "return_sampling_mask"),
        (COMPLETIONS, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (COMPLETIONS, {"repeat_penalty": 3}, "repeat_penalty"),
        (COMPLETIONS, {"repeat_penalty": 1.2, "repetition_penalty": 1.3}, "repeat_penalty"),
        (COMPLETIONS, {"repeat_penalty": 1.2, "repeat_last_n": 8}, "repeat_last_n"),
        (COMPLETIONS, {"n_predict": 2}, "n_predict"),
        (COMPLETIONS, {"grammar": "("}, "grammar"),
        (COMPLETIONS, {"guided_regex": "a", "regex": "b"}, "guided_regex"),
        (COMPLETIONS, {"guided_choice": ["a" * 40_001]}, "guided_choice"),
        (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (CHAT, {"response_format": {"type": "text", "schema": {"const": 7}}}, "response_format"),
        (CHAT, {"include_reasoning": False}, "include_reasoning"),
        (CHAT, {"thinking_token_budget": 5}, "thinking_token_budget"),
        (CHAT, {"messages": [{"role": "system", "content": "a", "tools": TOOLS}, *HI]}, "messages.tools"),
        (RESPONSES, {"n_cmpl": 2}, "n_cmpl"),
        (RESPONSES, {"return_token_ids": True}, "return_token_ids"),
        (RESPONSES, {"input": "word " * 4200, "truncation": "auto"}, "input"),
        (RESPONSES, {"metadata": {"a": "b" * 2**16}}, "metadata"),
        (MESSAGES, {"response_format": {"type": "json_object"}}, "response_format"),
        *((path, {"regex": "a"}, "regex") for path in ("/generate", MESSAGES)),
        (MESSAGES, {"min_tokens": 2}, "min_tokens"),
        ("/tokenize", {"prompt": None, "messages": HI, "session_params": {"id": "a"}}, "session_params"),
        ("/generate", {"session_params": {"id": "a" * 1025}}, "session_params.id"),
        *((path, {"cache_salt": "a" * 1025}, "cache_salt") for path in ("/generate", CHAT, MESSAGES, "/v1/score")),
        *((path, {"model": "a" * 4097}, "model") for path in (CHAT, RESPONSES, MESSAGES, "/v1/score")),
        *((CHAT, {name: "a" * 1025}, name) for name in ("extra_key", "lora_path", "reasoning_effort")),
    ],
)
def test_a_value_that_cannot_be_obeyed_is_refused_by_the_name_that_was_sent(server, path, fields, name):
    assert f"`{name}`" in refusal(server, path, **fields)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"guided_grammar": 'root ::= "yes"'}, "yes"),
        ({"guided_regex": "yes"}, "yes"),
        ({"guided_choice": ["a+b (c) é\n"]}, "a+b (c) é\n"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {"const": 7}}}}, "7"),
        ({"guided_json": {"const": 7}}, "7"),
        ({"structured_outputs": {"json": '{"const": 7}', "disable_any_whitespace": False}}, "7"),
        ({"structured_outputs": {"regex": "yes"}}, "yes"),
        ({"structured_outputs": {"choice": ["yes", "yes"]}}, "yes"),
        ({"structured_outputs": {"grammar": 'root ::= "yes"'}}, "yes"),
        ({"regex": "yes, no", "stop": ",", "include_stop_str_in_output": True}, "yes,"),
    ],
)
def test_the_peers_grammars_are_enforced(server, fields, text):
    assert completed(server, max_tokens=20, **fields) == text
    assert answer(server, CHAT, max_tokens=20, **fields)["choices"][0]["message"]["content"] == text
    assert answer(server, RESPONSES, max_output_tokens=20, **fields)["output"][0]["content"][0]["text"] == text


def test_the_peers_sampling_fields_work_as_our_own(server):
    biased = {"logit_bias": {"5000": 0.5, "6000": 100}, "frequency_penalty": 0}
    assert completed(server, logit_bias=[[5000, 0.5], [6000, 100]]) == completed(server, **biased)
    (first,) = answer(server, COMPLETIONS, temperature=0, return_token_ids=True)["choices"][0]["token_ids"]
    banned = answer(server, COMPLETIONS, temperature=0, return_token_ids=True, logit_bias=[[first, False]])
    assert banned["choices"][0]["token_ids"] != [first]
    assert completed(server, repeat_penalty=0.1) == completed(server, repetition_penalty=0.1) != completed(server)
    reply = answer(server, COMPLETIONS, max_tokens=None, n_predict=3, n_cmpl=2, ignore_eos=True)
    assert (len(reply["choices"]), reply["usage"]["completion_tokens"]) == (2, 6)
    reply = answer(server, COMPLETIONS, prompt=[5] * 4070, max_tokens=-1, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 4096
    assert completed(server, seed=-1, temperature=9) != completed(server, seed=-1, temperature=9)


def test_a_plain_text_format_does_not_hide_a_response_format(server):
    seven = {"type": "json_schema", "schema": {"const": 7}}
    reply = answer(server, RESPONSES, max_output_tokens=9, text={"format": {"type": "text"}}, response_format=seven)
    assert reply["output"][0]["content"][0]["text"] == "7"
    assert "only one" in refusal(server, RESPONSES, text={"format": seven}, response_format=seven)


def test_text_parts_of_a_response_are_kept_apart(server):
    parts = [{"type": "input_text", "text": text} for text in ("Add 12", "34 is apart")]
    joined = len(prompt_of(server, messages=[{"role": "user", "content": "Add 12\n34 is apart"}]))
    assert answer(server, RESPONSES, input=[{"role": "user", "content": parts}])["usage"]["input_tokens"] == joined


def test_a_prefix_message_is_continued(server):
    begun = {"role": "assistant", "content": "Well"}
    continued = prompt_of(server, messages=[*HI, begun], continue_final_message=True)
    assert prompt_of(server, messages=[*HI, begun | {"prefix": True}]) == continued


def test_a_system_message_is_cleared_by_the_next_users_message(server):
    def count(*messages):
        return answer(server, f"{MESSAGES}/count_tokens", messages=[*HI, *messages])["input_tokens"]

    note = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "Hello"}, *HI]
    assert count(note) > count() and count(note, *later) == count(*later)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "tide"}}},
        {"add_generation_prompt": False},
        {"messages": [*HI, {"role": "assistant", "content": "Well"}], "continue_final_message": True},
        {"input_ids": [5, 6]},
    ],
)
def test_tokenize_gives_the_tokens_of_a_chat(server, fields):
    assert answer(server, "/v1/tokenize", **BODIES[CHAT] | fields)["tokens"] == prompt_of(server, **fields)


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_count_tokens_gives_the_count_of_a_message(server, choice):
    fields = {"tools": [{"name": "tide", "input_schema": TIDE["parameters"]}], "tool_choice": {"type": choice}}
    usage = answer(server, MESSAGES, **fields)["usage"]
    counted = answer(server, f"{MESSAGES}/count_tokens", **BODIES[MESSAGES] | fields)["input_tokens"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"]


def test_tokenize_takes_llama_servers_content(server):
    assert answer(server, "/tokenize", prompt=None, content="Hi") == answer(server, "/tokenize")
