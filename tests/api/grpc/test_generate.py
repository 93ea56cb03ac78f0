import json
from pathlib import Path

import numpy as np
import pytest
from grpc import StatusCode
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from tokenizers import Tokenizer

from tests.api.grpc.worker import SCHEDULER, Worker, endless, ends_with, request
from tests.support.repeats import processor
from tests.support.server import TIMEOUT, wait_until

VOCAB = 49152
SCORED = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2, "token_ids_logprob": [9, 3]}


@pytest.fixture(scope="module")
def decode(tiny_model):
    return Tokenizer.from_file(str(Path(tiny_model, "tokenizer.json"))).decode


def rows(messages):
    return [list(zip(row.values, row.token_ids, strict=True)) for row in messages]


def http_rows(column):
    return [[(np.float32(value), token) for value, token, _ in row or ()] for row in column]


def test_tokens_and_every_kind_of_logprob_equal_those_over_http(worker):
    ids = [11, 12, 13, 14, 15]
    complete = worker.complete(ids, **SCORED)
    params = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    reply = worker.generate(input_ids=ids, sampling_params=params, **SCORED)
    meta, output, prompt = reply["meta_info"], complete.output_logprobs, complete.input_logprobs
    assert complete.output_ids == output.token_ids == reply["output_ids"]
    assert (complete.finish_reason, complete.prompt_tokens, complete.completion_tokens) == ("length", 5, 4)
    assert list(output.token_logprobs) == [np.float32(value) for value, _, _ in meta["output_token_logprobs"]]
    assert rows(output.top_logprobs) == http_rows(meta["output_top_logprobs"])
    assert rows(output.token_ids_logprobs) == http_rows(meta["output_token_ids_logprobs"])
    assert prompt.token_ids == ids[1:] and not prompt.token_logprobs[0].HasField("value")
    assert [score.value for score in prompt.token_logprobs[1:]] == [
        np.float32(value) for value, _, _ in meta["input_token_logprobs"][1:]
    ]
    assert rows(prompt.top_logprobs) == http_rows(meta["input_top_logprobs"])


def test_a_stream_sends_deltas_and_then_repeats_the_last(worker):
    whole = worker.complete(sampling={"max_new_tokens": 200}, **SCORED)
    streamed = request(sampling={"max_new_tokens": 200}, stream=True, request_id="mine", **SCORED)
    *responses, last = worker.stub.Generate(streamed)
    chunks, complete = [response.chunk for response in responses], last.complete
    assert {response.request_id for response in (*responses, last)} == {"mine"}
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.output_ids
    assert [x for chunk in chunks for x in chunk.output_logprobs.token_logprobs] == whole.output_logprobs.token_logprobs
    assert [chunk.completion_tokens for chunk in chunks] == list(np.cumsum([len(c.token_ids) for c in chunks]))
    assert chunks[0].input_logprobs == whole.input_logprobs
    assert not any(chunk.HasField("input_logprobs") for chunk in chunks[1:])
    assert (complete.output_ids, complete.completion_tokens) == (chunks[-1].token_ids, 200)
    assert rows(complete.output_logprobs.token_ids_logprobs) == rows(whole.output_logprobs.token_ids_logprobs)


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_samples_has_its_own_complete(worker, stream):
    responses = list(worker.stub.Generate(request(sampling={"n": 3, "temperature": 1.5}, stream=stream)))
    completes = [response.complete for response in responses if response.HasField("complete")]
    assert sorted(complete.index for complete in completes) == [0, 1, 2]
    assert stream or len(responses) == 3
    pieces = (
        [(r.chunk.index, r.chunk.token_ids) for r in responses]
        if stream
        else enumerate(c.output_ids for c in completes)
    )
    samples = [[], [], []]
    for index, tokens in pieces:
        samples[index] += tokens
    assert [len(sample) for sample in samples] == [4] * 3 and len(set(map(tuple, samples))) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_logprobs_follow_a_prompt_that_asks_for_no_output(worker, stream):
    first_row = worker.complete(**SCORED).output_logprobs.token_ids_logprobs[0]
    sampling = {"max_new_tokens": 0, "temperature": 0.5, "logit_bias": {"9": 5}}
    *_, last = worker.stub.Generate(request(sampling=sampling, stream=stream, **SCORED))
    complete = last.complete
    assert list(complete.output_logprobs.token_ids_logprobs) == [first_row]
    assert not complete.output_ids and not complete.output_logprobs.token_logprobs
    assert (complete.finish_reason, complete.completion_tokens) == ("length", 0)


def test_zero_values_are_neutral_and_a_length_may_be_zero(worker):
    neutral = {"top_p": 1, "top_k": -1, "repetition_penalty": 1, "n": 1, "stream_interval": 0}
    assert worker.complete(data_parallel_rank=0, mm_inputs={}, disaggregated_params={}) == worker.complete(
        sampling=neutral
    )
    nothing = worker.complete(sampling={"max_new_tokens": 0}, return_logprob=True)
    assert not nothing.output_ids and nothing.input_logprobs.token_ids == [5, 6, 7]


def test_a_stop_says_what_matched(worker):
    tokens = worker.complete().output_ids
    by_id = worker.complete(sampling={"stop_token_ids": [tokens[1]]})
    assert (by_id.finish_reason, by_id.matched_token_id, by_id.output_ids) == ("stop", tokens[1], tokens[:2])
    by_text = worker.complete(sampling={"regex": "red green blue", "stop": ["een"], "max_new_tokens": 30})
    assert (by_text.finish_reason, by_text.matched_stop_str) == ("stop", "een")


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": '"yes"'},
        {"json_schema": '{"const": "yes"}'},
        {"ebnf_grammar": 'root ::= "\\"yes\\""'},
        {
            "structural_tag": json.dumps(
                {"type": "structural_tag", "format": {"type": "const_string", "value": '"yes"'}}
            )
        },
    ],
    ids=lambda constraint: next(iter(constraint)),
)
def test_constraints_hold(worker, decode, constraint):
    complete = worker.complete(sampling=constraint | {"max_new_tokens": 40, "ignore_eos": False})
    assert (decode(list(complete.output_ids)).strip(), complete.finish_reason) == ('"yes"', "stop")


def test_sglangs_ban_on_repeats_is_built_in(worker):
    sampling = {"temperature": 0, "max_new_tokens": 6, "logit_bias": {"700": 90, "701": 60, "702": 30}}
    sampling["custom_params"] = {"ngram_size": 1, "window_size": 2, "whitelist_token_ids": [5]}
    assert (
        list(worker.complete(sampling=sampling, custom_logit_processor=processor()).output_ids) == [700, 701, 702] * 2
    )


def test_a_grammar_starts_after_required_reasoning(tiny_model, decode):
    sampling = {"regex": "yes", "custom_params": {"thinking_budget": 5}, "max_new_tokens": 40, "ignore_eos": False}
    with Worker(tiny_model, "--reasoning-parser", "qwen3") as worker:
        complete = worker.complete(sampling=sampling, require_reasoning=True)
        labels = worker.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args
    reasoning, answer = (
        complete.output_ids[: complete.reasoning_tokens],
        complete.output_ids[complete.reasoning_tokens :],
    )
    assert len(reasoning) > 5 and decode(reasoning).endswith("</think>") and decode(answer).strip() == "yes"
    assert (labels["constrained_decoding_start"], labels["engine_reasoning_parser"]) == ("after_reasoning", "qwen3")


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_cannot_go_on_is_marked_for_the_gateway(worker, stream):
    with ends_with(StatusCode.FAILED_PRECONDITION, "no token") as caught:  # the tokenizer has none for this byte
        list(worker.stub.Generate(request(sampling={"regex": "1\x04"}, stream=stream)))
    assert ("smg-constraint-failed", "engine") in caught.value.trailing_metadata()


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_violation_fails_a_lone_sample_and_marks_one_of_several(worker, stream):
    sampling = {"json_schema": '{"const": [1, 1], "uniqueItems": true}', "max_new_tokens": 200}
    with ends_with(StatusCode.FAILED_PRECONDITION, "`uniqueItems` is violated"):
        list(worker.stub.Generate(request(sampling=sampling, stream=stream)))
    responses = worker.stub.Generate(request(sampling=sampling | {"n": 2}, stream=stream))
    ends = [each.complete for each in responses if each.HasField("complete")]
    assert [(end.finish_reason, "`uniqueItems`" in end.matched_stop_str) for end in ends] == [("abort", True)] * 2


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"ids": []}, "`input_ids`"),
        ({"ids": [5, VOCAB]}, "`input_ids`"),
        ({"ids": [5] * 131072}, "maximum context length is 131072 tokens"),
        ({"request_id": "é" * 5000}, "`request_id`"),
        ({"top_logprobs_num": VOCAB + 1}, "`top_logprobs_num`"),
        ({"sampling": {"temperature": float("nan")}}, "`temperature`"),
        ({"sampling": {"n": 2**32 - 1}}, "`n`"),
        ({"sampling": {"stop": [""] * 33}}, "`stop`"),
        ({"sampling": {"logit_bias": {"word": 1}}}, "`logit_bias`"),
        ({"sampling": {"ebnf_grammar": "root ::= missing"}}, "`ebnf_grammar`"),
        ({"sampling": {"json_schema": '{"type":"object","properties":{"age":7}}'}}, "`json_schema`"),
        ({"sampling": {"custom_params": {"thinking_budget": 1.5}}}, "`custom_params.thinking_budget`"),
        ({"sampling": {"custom_params": {"thinking_budget": float("inf")}}}, "`custom_params`"),
        ({"mm_inputs": {"image_data": [b"png"]}}, "`mm_inputs`"),
        ({"input_embeds": [0.0]}, "`input_embeds`"),
        ({"return_hidden_states": True}, "`return_hidden_states`"),
        ({"disaggregated_params": {"bootstrap_room": 4}}, "`bootstrap_room`"),
        ({"custom_logit_processor": "code"}, "`custom_logit_processor`"),
        ({"lora_id": "adapter"}, "`lora_id`"),
        ({"data_parallel_rank": 1}, "`data_parallel_rank`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_by_name_before_any_message(worker, fields, named):
    with ends_with(StatusCode.INVALID_ARGUMENT, named):
        next(worker.stub.Generate(request(stream=True, **fields)))


def test_a_message_that_is_broken_or_too_large_is_refused(worker):
    call = worker.channel.unary_stream(f"/{SCHEDULER}/Generate")
    with ends_with(StatusCode.INVALID_ARGUMENT, "not a valid GenerateRequest"):
        next(call(b"\x0a\x02\xff\xff"))
    with ends_with(StatusCode.RESOURCE_EXHAUSTED):
        next(call(bytes(33 << 20)))


def test_abort_ends_one_request_and_frees_its_id(worker):
    sse = {name: worker.stub.Generate(endless(request_id=name, stream=True)) for name in ("a1", "a10")}
    for stream in sse.values():
        next(stream)
    with ends_with(StatusCode.INVALID_ARGUMENT, "Duplicate `request_id`"):
        worker.complete(request_id="a1")
    assert worker.stub.Abort(pb.AbortRequest(request_id="")).success and worker.running() == 2
    assert worker.stub.Abort(pb.AbortRequest(request_id="a1")).success
    assert [*sse["a1"]][-1].complete.finish_reason == "abort" and worker.running() == 1
    assert worker.complete(request_id="a1").finish_reason == "length"
    sse["a10"].cancel()


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_or_passing_the_deadline_aborts(worker, stream):
    calls = [worker.stub.Generate(endless(stream=stream)) for _ in range(8)]
    wait_until(lambda: worker.running() == 8)
    for call in calls:
        call.cancel()
    with ends_with(StatusCode.DEADLINE_EXCEEDED):
        list(worker.stub.Generate(endless(stream=stream), timeout=0.05))
    wait_until(lambda: worker.running() == 0)


def test_a_burst_is_served_whole(worker):
    calls = [worker.stub.Generate(request(sampling={"max_new_tokens": 1})) for _ in range(1200)]
    assert {next(call).complete.finish_reason for call in calls} == {"length"}


def test_a_generation_model_refuses_to_embed(worker):
    with ends_with(StatusCode.INVALID_ARGUMENT, "embedding"):
        worker.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": [5]}))


def some_of(**fields):
    """A few fields at a time, or nearly every request would be refused."""
    names = st.lists(st.sampled_from(list(fields)), max_size=3, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: fields[name] for name in chosen}))


floats = st.floats(0, 1, width=32) | st.floats(width=32)
signed = st.integers(-2, 4) | st.sampled_from([-(2**31), 1024, VOCAB, 2**31 - 1])
unsigned = st.integers(0, 4) | st.sampled_from([VOCAB - 1, VOCAB, 2**32 - 1])
texts = st.text(max_size=8) | st.sampled_from(["{}", "a*", "[^\\s\\S]", 'root ::= ""', '{"enum":[]}', "\0", "(" * 9000])
odd_sampling = some_of(
    **dict.fromkeys(("temperature", "top_p", "min_p"), floats),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), floats),
    **dict.fromkeys(("top_k", "stream_interval"), signed),
    **dict.fromkeys(("n", "min_new_tokens"), unsigned),
    **dict.fromkeys(("regex", "json_schema", "ebnf_grammar", "structural_tag"), texts),
    **dict.fromkeys(("ignore_eos", "no_stop_trim", "skip_special_tokens"), st.booleans()),
    max_new_tokens=st.integers(0, 4) | st.just(2**32 - 1),
    custom_params=st.dictionaries(texts | st.just("thinking_budget"), floats | texts | st.none(), max_size=2),
    stop=st.lists(texts, max_size=3),
    stop_token_ids=st.lists(unsigned, max_size=3),
    logit_bias=st.dictionaries(texts | signed.map(str), floats, max_size=3),
)
odd_fields = some_of(
    **dict.fromkeys(("logprob_start_len", "top_logprobs_num", "data_parallel_rank"), signed),
    **dict.fromkeys(("require_reasoning", "log_metrics"), st.booleans()),
    ids=st.lists(unsigned, max_size=3),
    request_id=texts,
    token_ids_logprob=st.lists(unsigned, max_size=3),
)


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(sampling=odd_sampling, fields=odd_fields, stream=st.booleans(), scored=st.booleans())
def test_odd_values_get_an_answer_or_a_refusal(worker, sampling, fields, stream, scored):
    call = worker.stub.Generate(request(sampling=sampling, stream=stream, return_logprob=scored, **fields), TIMEOUT)
    try:
        completes = sum(response.HasField("complete") for response in call)
    except Exception:
        assert call.code() in (StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION), call.details()
    else:
        assert completes == (sampling.get("n") or 1)
