"""A value that breaks a keyword which no grammar can enforce is reported by every API."""

import json

import pytest

from tests.api.dialects import BODIES


def pair_of(values):
    pair = {"type": "array", "prefixItems": [{"enum": values}] * 2, "items": False, "minItems": 2, "uniqueItems": True}
    return {"type": "object", "properties": {"ids": pair}, "required": ["ids"], "additionalProperties": False}


REPEATS = pair_of([1])
NAMED = {"name": "f", "schema": REPEATS}
FUNCTION = {"name": "f", "parameters": REPEATS, "strict": True}
LONG = {"max_tokens": 600}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/generate", {"sampling_params": {"json_schema": REPEATS, "max_new_tokens": 600}}),
        ("/v1/completions", LONG | {"json_schema": REPEATS}),
        ("/v1/chat/completions", LONG | {"response_format": {"type": "json_schema", "json_schema": NAMED}}),
        ("/v1/chat/completions", LONG | {"tools": [{"function": FUNCTION}], "tool_choice": "required"}),
        ("/v1/responses", {"text": {"format": {"type": "json_schema"} | NAMED}}),
        ("/v1/responses", {"tools": [{"type": "function"} | FUNCTION], "tool_choice": "required"}),
        ("/v1/messages", LONG | {"output_config": {"format": {"type": "json_schema", "schema": REPEATS}}}),
        ("/v1/messages", LONG | {"tools": [{"name": "f", "input_schema": REPEATS}], "tool_choice": {"type": "any"}}),
    ],
)
def test_a_violation_is_an_error_and_never_an_ordinary_end(server, path, fields, stream):
    response = server.post(path, BODIES[path] | fields | {"stream": stream})
    assert response.status_code == (200 if stream else 400)
    assert '`uniqueItems` is violated at \\"/ids\\"' in response.text
    endings = ('"stop"', 'reason":"tool_calls"', 'reason":"tool_use"', '"end_turn"', '"completed"')
    assert not [ending for ending in endings if ending in response.text]


def test_a_number_is_checked_when_the_output_ends(server):
    schema = {"type": "integer", "minimum": 10, "maximum": 99, "not": {"multipleOf": 0.5}}
    for extra in ({}, {"ignore_eos": True}):
        response = server.post("/generate", {"text": "a", "sampling_params": {"json_schema": schema} | extra})
        assert response.status_code == 400 and "`not` is violated at the top level" in response.text
    schema = {"type": "number", "enum": [1, 12], "not": {"multipleOf": 5}}
    assert server.generate(text="a", sampling_params={"json_schema": schema})["text"] in ("1", "12")


@pytest.mark.parametrize("values", [[1, 1], [1, 2]])
def test_a_value_is_checked_if_its_last_token_ends_the_request(server, values):
    def generate(**stop):
        items = [{"const": value} for value in values]
        schema = {"type": "array", "prefixItems": items, "items": False, "minItems": 2, "uniqueItems": True}
        params = {"json_schema": schema, "temperature": 0, "max_new_tokens": 600} | stop
        return server.post("/generate", {"text": "a", "sampling_params": params})

    whole = generate(json_schema={"const": values}).json()
    *ids, last, _eos = whole["output_ids"]
    for stop, text, kind in (
        ({"stop": "]"}, whole["text"][:-1], "stop"),
        ({"stop_token_ids": [last], "no_stop_trim": True}, whole["text"], "stop"),
        ({"max_new_tokens": len(ids) + 1}, whole["text"], "length"),
    ):
        response = generate(**stop)
        if values == [1, 1]:
            assert response.status_code == 400 and "`uniqueItems`" in response.text, stop
        else:
            assert (response.json()["text"], response.json()["meta_info"]["finish_reason"]["type"]) == (text, kind)


@pytest.mark.parametrize("stream", [False, True])
def test_a_violation_spares_the_other_samples(server, stream):
    body = LONG | {"prompt": "a", "json_schema": pair_of([1, 2]), "n": 16, "seed": 1, "temperature": 2}
    if stream:
        with server.stream("/v1/completions", **body) as chunks:
            choices = [choice for chunk in chunks for choice in chunk["choices"]]
    else:
        choices = server.post("/v1/completions", body).json()["choices"]
    ends = [choice for choice in choices if choice["finish_reason"]]
    assert len(ends) == 16 and {end["finish_reason"] for end in ends} == {"stop", "abort"}
    for end in ends:
        first, second = json.loads("".join(each["text"] for each in choices if each["index"] == end["index"]))["ids"]
        assert (first == second) == (end["finish_reason"] == "abort") == ("`uniqueItems`" in str(end.get("error")))


def test_a_violation_spares_the_other_prompts(server):
    params = [{"json_schema": schema, "max_new_tokens": 600} for schema in (REPEATS, {"const": 1})]
    bad, good = (
        each["meta_info"]["finish_reason"] for each in server.generate(text=["a", "b"], sampling_params=params)
    )
    assert (bad["type"], bad["status_code"], good["type"]) == ("abort", 400, "stop") and "`uniqueItems`" in bad[
        "message"
    ]
