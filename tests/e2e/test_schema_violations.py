"""A value that breaks a keyword which no grammar can enforce is reported by every API."""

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
