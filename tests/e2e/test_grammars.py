import json
import re
from typing import Literal

import pydantic
import pytest

from tests.support.faulty_server import SLOW_GRAMMAR
from tests.support.server import wait_until

SCHEMA = {
    "type": "object",
    "properties": {"zebra": {"type": "boolean"}, "age": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["zebra", "age"],
    "additionalProperties": False,
}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>red</a>"}}
HI = [{"role": "user", "content": "Hi"}]
JSON_ANSWER = r'\s*\{\s*"zebra"\s*:\s*(true|false)\s*,\s*"age"\s*:\s*\d\s*\}'


def chat_text(server, **fields):
    response = server.post("/v1/chat/completions", {"messages": HI, "max_tokens": 400, "seed": 1} | fields)
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("field", "source", "answer"),
    [
        ("regex", r"[ab]{3}\d", r"[ab]{3}\d"),
        ("ebnf", 'root ::= "yes" | "no"', "yes|no"),
        ("json_schema", json.dumps(SCHEMA), JSON_ANSWER),
        ("json_schema", SCHEMA, JSON_ANSWER),
        ("structural_tag", json.dumps(TAG), "<a>red</a>"),
    ],
)
def test_each_grammar_field_works_on_each_route(server, field, source, answer):
    before = server.metrics()("num_so_requests_total")
    unset = {"regex": "", "ebnf": None}
    native = server.generate(text="a", sampling_params=unset | {field: source, "max_new_tokens": 400})
    completion = server.post("/v1/completions", {"prompt": "a", "max_tokens": 400, field: source}).json()
    for text in (native["text"], completion["choices"][0]["text"], chat_text(server, **{field: source})):
        assert re.fullmatch(answer, text), text
    assert native["meta_info"]["finish_reason"]["type"] == "stop"
    metric = server.metrics()
    assert (metric("num_so_requests_total"), metric("num_grammar_queue_reqs")) == (before + 3, 0)


def test_each_response_format(server):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": SCHEMA}}
    assert re.fullmatch(JSON_ANSWER, chat_text(server, response_format=schema))
    assert chat_text(server, response_format={"type": "json_object"}, max_tokens=4).lstrip().startswith("{")
    assert chat_text(server, response_format=TAG) == "<a>red</a>"
    assert chat_text(server, response_format={"type": "text"}, regex="red") == "red"


def test_the_openai_client_parses_a_pydantic_model(client):
    class Place(pydantic.BaseModel):
        country: Literal["France", "Peru"]

    class Capital(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        place: Place

    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    reply = client.chat.completions.parse(model="smol", messages=question, response_format=Capital, temperature=0)
    assert isinstance(reply.choices[0].message.parsed.place, Place)


@pytest.mark.parametrize(("stop", "text"), [("een blu", "red gr"), ("blue sky", "red green blue")])
def test_held_text_is_cut_or_flushed(server, stop, text):
    params = {"regex": "red green blue", "stop": stop}
    assert server.generate(text="a", sampling_params=params)["text"] == text
    with server.stream("/v1/completions", prompt="a", **params) as chunks:
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


def test_seeded_samples_of_a_stream_differ_repeat_and_finish_once_each(server):
    def ask():
        texts, finishes = [""] * 3, []
        with server.stream("/v1/completions", prompt="a", n=3, seed=5, temperature=1.2, regex="[a-z]{12}") as chunks:
            for (choice,) in (chunk["choices"] for chunk in chunks):
                texts[choice["index"]] += choice["text"]
                finishes += [choice["index"]] * bool(choice["finish_reason"] and choice["timings"])
        assert sorted(finishes) == [0, 1, 2]
        return texts

    texts = ask()
    assert len(set(texts)) == 3 and ask() == texts


def test_an_abort_while_the_grammar_compiles_is_the_only_reply(faulty, pool):
    server, release = faulty
    body = {"text": "a", "rid": "slow", "sampling_params": {"regex": SLOW_GRAMMAR}}
    pending = pool.submit(server.generate, **body)
    wait_until(lambda: server.metrics()("num_grammar_queue_reqs") == 1)
    assert server.metrics()("scheduler_queue_pressure", reason="deferred") > 0
    assert server.generate(text="a", sampling_params={"regex": "red"})["text"] == "red"
    server.post("/abort_request", {"rid": "slow"})
    assert (pending.result()["meta_info"]["finish_reason"]["type"], pending.result()["text"]) == ("abort", "")
    release()
    assert server.generate(**body)["text"] == SLOW_GRAMMAR
    assert server.metrics()("num_requests_total") == 3
    server.assert_healthy()


def test_one_tools_malformed_keyword_leaves_anothers_enum_enforced(server):
    schemas = {
        "tide": {"properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]},
        "mark": {"properties": {"a\nb": {"const": 1, "uniqueItems": "yes"}}},
    }
    tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]
    body = {"messages": HI, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    reply = server.post("/v1/chat/completions", body | {"n": 40, "seed": 1, "temperature": 2, "max_tokens": 400}).json()
    calls = [choice["message"]["tool_calls"][0]["function"] for choice in reply["choices"]]
    assert {json.loads(call["arguments"])["port"] for call in calls if call["name"] == "tide"} == {"Brest", "Cork"}
    wait_until(lambda: any(r"keywords=['mark#/properties/a\nb/uniqueItems']" in line for line in server.log))


def test_a_custom_tools_input_matches_its_grammar(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": r'start: ("+" /["\\\t]{1,2}/ "\n")~2'}
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "edit", "format": grammar}], "max_output_tokens": 200}
    reply = server.post("/v1/responses", body | {"tool_choice": "required", "parallel_tool_calls": False}).json()
    (call,) = reply["output"]
    assert call["type"] == "custom_tool_call" and re.fullmatch(r'(\+["\\\t]{1,2}\n){2}', call["input"])
    grammar["definition"] = "start: missing"
    refusal = server.post("/v1/responses", body)
    assert refusal.status_code == 400 and "the grammar of `edit` is invalid" in refusal.text


def test_a_regex_overtakes_another_calls_schemas(server, pool):
    sampling = [{"json_schema": json.dumps({"const": number}), "max_new_tokens": 1} for number in range(1000)]
    many = pool.submit(server.post, "/generate", {"text": ["a"] * 1000, "sampling_params": sampling, "rid": "many"})
    wait_until(lambda: server.metrics()("num_grammar_queue_reqs") > 0)
    assert server.generate(text="a", sampling_params={"regex": "overtaken"})["text"] == "overtaken"
    assert server.metrics()("num_grammar_queue_reqs") > 0
    server.post("/abort_request", {"rid": "many"})
    assert many.result().status_code == 200
    server.assert_healthy()
