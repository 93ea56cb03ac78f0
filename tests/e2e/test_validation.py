import http.client
import json

import pytest

from headrace.service.protocol import limits

V = 49152
NAN, INF = float("nan"), float("inf")
HI = [{"role": "user", "content": "Hi"}]
BAD_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"properties": {"age": 7}}}}
TOO_LONG = "maximum context length is 4096 tokens"

BAD_SAMPLING = [
    *({name: value} for name in ("temperature", "top_p", "min_p") for value in (NAN, INF, -1, "hot", 10**400)),
    *({name: value} for name in ("frequency_penalty", "presence_penalty", "repetition_penalty") for value in (NAN, 3)),
    *({"top_k": value} for value in (-2, 1.5)),
    *({"n": value} for value in (0, 4097, 10**30)),
    *({"max_new_tokens": value} for value in (-1, 4096, 10**30, True)),
    *({"min_new_tokens": value} for value in (-1, 129, 10**30)),
    *({"logit_bias": value} for value in ({"x": 1}, {str(V): 1}, {"-1": 1}, {"5": NAN}, {"5": "a"}, [1])),
    *({"stop_token_ids": value} for value in ([V], [-1], [10**30], ["a"])),
    *({"stop": value} for value in (["a"] * 33, "a" * 1025, [5])),
    {"stop_regex": "("},
    {"stream_interval": 0},
    {"sampling_seed": "x"},
    {"temprature": 1},
    {"min_new_tokens": 1, "stop_token_ids": list(range(V))},
    *({name: value} for name in ("regex", "ebnf", "json_schema", "structural_tag") for value in ("(", 5)),
    {"json_schema": '{"type":"object","properties":{"age":7}}'},
    {"json_schema": "[" * 101 + "]" * 101},
    {"regex": "a" * 100_001},
    {"regex": "a", "ebnf": 'root ::= "a"'},
]

BAD_GENERATE = [
    *(({"input_ids": ids}, "input_ids") for ids in ([5, V], [5, -3], [], [[]], [10**30], [5, [6]], [1.5], "a")),
    *(({"text": text}, "text") for text in ("", [], ["a", ""], 5, "\ud83d")),
    ({}, "text"),
    ({"text": "a", "input_ids": [5]}, "input_ids"),
    ({"input_ids": [5] * 4096}, TOO_LONG),
    ({"text": "word " * 5000}, TOO_LONG),
    ({"text": "word " * 100_000}, "has more than 4968 tokens"),
    ({"text": "a" * (4096 * limits.MAX_CHARS_PER_TOKEN + 1)}, "524289 characters"),
    ({"input_ids": [5] * 4090, "sampling_params": {"max_new_tokens": 7}}, TOO_LONG),
    ({"input_ids": [5] * 4090, "sampling_params": {"min_new_tokens": 7}}, TOO_LONG),
    ({"text": "a", "return_logprob": True, "top_logprobs_num": V + 1}, "limit of 1024"),
    ({"text": "a", "return_logprob": True, "token_ids_logprob": [V]}, "token_ids_logprob"),
    ({"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
    ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
    ({"text": ["a", "b"], "sampling_params": [{"n": 1}, {"n": 2}]}, "`n`"),
    ({"text": ["a", "b"], "rid": ["x", "x"]}, "rid"),
    ({"text": "a", "rid": "x" * 1025}, "rid"),
    ({"text": ["a"] * 17, "sampling_params": {"n": 4096}}, "limit is 65536"),
    ({"text": ["a"] * 65537}, "limit is 65536"),
    ({"input_ids": [[5] * 3000] * 3, "sampling_params": {"n": 4096}}, "tokens over all samples"),
    (
        {
            "input_ids": [5] * 999,
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": 1024,
            "sampling_params": {"n": 9},
        },
        "logprobs over all samples",
    ),
    *(
        ({"text": "a", name: value}, name)
        for name, value in {
            "lora_path": "a",
            "session_params": {"id": "s"},
            "priority": -(2**63) - 1,
            "image_data": ["x"],
            "input_embeds": [[0.0]],
            "return_hidden_states": True,
            "bootstrap_room": 0,
            "routed_dp_rank": 1,
        }.items()
    ),
]

BAD_OPENAI = [
    ("chat/completions", {}, "messages"),
    ("chat/completions", {"messages": ["Hi"]}, "messages[0]"),
    ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    ("chat/completions", {"messages": HI, "min_tokens": 4096}, "min_tokens"),
    ("chat/completions", {"messages": HI, "max_completion_tokens": -2}, "max_completion_tokens"),
    ("chat/completions", {"messages": HI, "min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    ("chat/completions", {"messages": HI, "logprobs": True, "top_logprobs": V + 1}, "top_logprobs"),
    ("chat/completions", {"messages": HI, "temperature": NAN}, "temperature"),
    ("chat/completions", {"messages": HI, "response_format": {"type": "yaml"}}, "response_format"),
    ("chat/completions", {"messages": HI, "response_format": {"type": "json_schema"}}, "response_format"),
    ("chat/completions", {"messages": HI, "response_format": BAD_FORMAT}, "response_format"),
    ("chat/completions", {"messages": HI, "response_format": {"type": "structural_tag"}}, "response_format"),
    ("chat/completions", {"messages": HI, "response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
    ("chat/completions", {"messages": HI, "priority": 2**63}, "priority"),
    ("chat/completions", {"messages": HI, "tool_choice": "required"}, "tool_choice"),
    ("chat/completions", {"messages": HI, "tool_choice": {"type": "function"}}, "tool_choice"),
    ("chat/completions", {"messages": HI, "model": "org/tiny:adapter"}, "model"),
    *(("completions", {"prompt": prompt}, "prompt") for prompt in ("", [], [5, V], ["a", 5], [5, "a"], None)),
    ("completions", {"prompt": "a", "logprobs": V + 1}, "logprobs"),
    ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("completions", {"prompt": "a", "json_schema": '{"type":"object","properties":{"age":7}}'}, "json_schema"),
]


def refusal(server, path, body):
    """The same 400 comes whether or not a stream was asked for, and however often."""
    whole, streamed = server.post(path, body), server.post(path, body | {"stream": True})
    assert (whole.status_code, streamed.status_code) == (400, 400), str(body)[:200]
    assert whole.text == streamed.text
    return whole


def test_bad_sampling_params_are_refused_by_name(server):
    for params in BAD_SAMPLING:
        assert next(iter(params)) in refusal(server, "/generate", {"text": "a", "sampling_params": params}).text


def test_bad_generate_fields_are_refused_by_name(server):
    for body, words in BAD_GENERATE:
        assert words in refusal(server, "/generate", body).text


def test_bad_openai_fields_are_refused_by_the_name_that_was_sent(server):
    for path, body, field in BAD_OPENAI:
        error = refusal(server, f"/v1/{path}", body).json()["error"]
        assert error["type"] == "invalid_request_error" and field in error["message"]
        assert error["param"] == field or body.get(field) is None


def test_bad_fields_of_the_other_routes_are_refused_by_name(server):
    assert "prompt" in refusal(server, "/tokenize", {}).text
    assert "limit" in refusal(server, "/tokenize", {"prompt": "a" * (limits.MAX_TOKENIZE_SIZE + 1)}).text
    assert "tokens" in refusal(server, "/detokenize", {"tokens": [5, V]}).text
    assert "mode" in refusal(server, "/pause_generation", {"mode": "nap"}).text
    assert "timeout" in refusal(server, "/open_session", {"timeout": NAN}).text
    assert "session_id" in refusal(server, "/open_session", {"session_id": "x" * 1025}).text
    assert "session_id" in refusal(server, "/close_session", {}).text
    assert "rid" in refusal(server, "/abort_request", {"rid": 5}).text
    for target in ("/flush_cache?timeout=nan", "/flush_cache?timeout=x", "/v1/loads?include=x", "/v1/loads?dp_rank=1"):
        response = server.http.get(target)
        assert response.status_code == 400 and target.split("?")[1].split("=")[0] in response.text


def test_extreme_but_valid_values_are_served(server):
    for params in (
        {"top_k": 10**30, "sampling_seed": -(10**30)},
        {"temperature": 2e-6, "logit_bias": {"5": 1e300, "6": -1e300}, "repetition_penalty": 1e-300},
        {"temperature": 1e6, "min_p": 1},
    ):
        params |= {"max_new_tokens": 3, "ignore_eos": True}
        reply = server.generate(input_ids=[0, V - 1], sampling_params=params, return_logprob=True)
        assert all(logprob <= 0 for logprob, _, _ in reply["meta_info"]["output_token_logprobs"])


def test_native_errors_have_sglangs_three_shapes(server):
    assert server.post("/generate", {"text": ""}).json() == {"error": {"message": "`text` is empty."}}
    assert "bogus" in server.post("/generate", {"text": "a", "sampling_params": {"bogus": 1}}).json()["error"]
    for body in (b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"text": 5}', b'{"\\ud83d": 1}'):
        response = server.http.post("/generate", content=body)
        assert (response.status_code, response.json()["object"], response.json()["code"]) == (400, "error", 400)


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", headers={"content-length": str(limits.MAX_BODY_BYTES + 1)})
    response = connection.getresponse()
    assert response.status == 413 and str(limits.MAX_BODY_BYTES) in json.load(response)["error"]["message"]
    connection.close()


def test_an_oversized_body_of_unstated_length_is_refused(server):
    megabytes = (b" " * 2**20 for _ in range(limits.MAX_BODY_BYTES // 2**20 + 1))
    assert server.http.post("/generate", content=megabytes).status_code == 413


@pytest.mark.parametrize(("item", "count"), [(b"5,", limits.MAX_BODY_COMMAS), (b"[5],", limits.MAX_BODY_NESTS)])
def test_a_body_of_too_many_values_is_refused_unparsed(server, item, count):
    response = server.http.post("/generate", content=b'{"input_ids": [' + item * (count + 1) + b"not JSON")
    assert response.status_code == 413 and str(count) in response.text


def test_no_depth_of_nesting_gives_a_500(server):
    for depth in range(900, 1010, 2):
        nested = b"[" * depth + b"]" * depth
        body = b'{"messages": [{"role": "user", "a": %b}], "json_schema": {"enum": %b}}' % (nested, nested)
        for padding in (b"", b" " * 2**18):
            assert server.http.post("/v1/chat/completions", content=body + padding).status_code == 400


def test_a_large_body_is_read_like_a_small_one(server):
    def post(text):
        body = f'\ufeff{{"text": {text}, "rid": null, "sampling_params": {{"max_new_tokens": 1}}}}'
        return server.http.post("/generate", content=body.encode() + b" " * 2**19).status_code

    assert [post(text) for text in ('"a"', '"\\ud83d"', "NaN", "5", "[" * 100_000)] == [200, 400, 400, 400, 400]


@pytest.mark.parametrize("split", [False, True])
def test_an_offer_of_http2_is_declined_and_keeps_its_body(server, split):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    body = b'{"tokens": [2382]}'
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    for _ in range(2):  # the connection stays good
        if split:
            connection.request("POST", "/detokenize", iter([body[:5], body[5:]]), offer)
        else:
            connection.request("POST", "/detokenize", body, offer)
        assert json.load(connection.getresponse()) == {"text": " red"}
    connection.request("GET", "/health", headers=offer)
    assert connection.getresponse().status == 200
    connection.close()


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/nothing", 404), ("GET", "/generate", 405)])
def test_a_wrong_route_gets_a_json_error(server, method, path, status):
    response = server.http.request(method, path)
    assert response.status_code == status and "route" in str(response.json())


@pytest.mark.parametrize(
    "sampling",
    [{"logit_bias": {"5": -INF}}, {"custom_params": {"mine": 1}}, {"stop_regex": ["Answer:.{0,80}\n", "[^\n]{100}"]}],
)
def test_what_users_really_send_is_served(server, sampling):
    reply = server.generate(text="a", sampling_params=sampling | {"max_new_tokens": 2, "ignore_eos": True})
    assert len(reply["output_ids"]) == 2


def test_a_long_text_that_fits_is_read_whole(server):
    text = " international" * 4000
    assert server.generate(text=text, sampling_params={"max_new_tokens": 0})["meta_info"]["prompt_tokens"] == 4000


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_every_dialect_reads_a_gateways_fields(server, route):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "bootstrap_host": "prefill"}
    response = server.post(f"/v1/{route}", body | {"prompt" if route == "completions" else "input": "Hi"})
    assert response.status_code == 400 and "`bootstrap_host` needs a server with --disaggregation-mode" in response.text
