import math

import pytest

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
EOS, RED = 2, 2382


def forced(token, **params):
    return {"temperature": 0, "max_new_tokens": 4, "logit_bias": {str(token): 1000}} | params


def test_a_reply_has_sglangs_shape(server):
    reply = server.generate(text="Hello there", sampling_params=GREEDY, rid="shape", return_prompt_token_ids=True)
    meta = reply["meta_info"]
    assert reply["text"] == server.post("/detokenize", {"tokens": reply["output_ids"]}).json()["text"]
    assert reply["prompt_token_ids"] == server.post("/tokenize", {"prompt": "Hello there"}).json()["tokens"]
    timings = meta.pop("timings")
    assert list(timings) == ["queue", "prefill", "decode"] and min(timings.values()) > 0
    assert sum(timings.values()) < meta.pop("e2e_latency")
    assert meta == {
        "id": "shape",
        "finish_reason": {"type": "length", "length": 8, "ignored_stop": None},
        "prompt_tokens": 2,
        "completion_tokens": 8,
        "cached_tokens": 0,
        "cached_tokens_details": None,
        "reasoning_tokens": 0,
        "num_retractions": 0,
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": 8}],
        "dp_rank": None,
    }


def test_a_batch_is_flat_and_prompt_major(server):
    replies = server.generate(input_ids=[[5, 6], [7, 8, 9]], sampling_params=GREEDY | {"n": 2}, rid="b")
    assert [reply["meta_info"]["id"] for reply in replies] == ["b_0_0", "b_0_1", "b_1_0", "b_1_1"]
    assert replies[2]["output_ids"] == server.generate(input_ids=[7, 8, 9], sampling_params=GREEDY)["output_ids"]


def test_a_large_batch_and_its_large_reply_come_through_whole(server):
    prompts = [[100 + index] for index in range(600)]
    body = {"sampling_params": GREEDY | {"max_new_tokens": 2}, "return_logprob": True, "top_logprobs_num": 20}
    replies = server.generate(input_ids=prompts, **body)
    with server.stream(input_ids=prompts, **body) as frames:
        last = {frame["index"]: frame for frame in frames}
    scores = [reply["meta_info"]["output_top_logprobs"] for reply in replies]
    assert scores == [last[index]["meta_info"]["output_top_logprobs"] for index in range(600)]
    assert scores[-1] == server.generate(input_ids=prompts[-1], **body)["meta_info"]["output_top_logprobs"]


def test_a_batch_takes_one_value_for_each_prompt(server):
    params = [GREEDY | {"max_new_tokens": 1}, GREEDY | {"max_new_tokens": 3}]
    first, second = server.generate(
        text=["a", "b"], sampling_params=params, rid=["x", "y"], return_logprob=[False, True]
    )
    assert (first["meta_info"]["id"], len(first["output_ids"])) == ("x", 1)
    assert "output_token_logprobs" not in first["meta_info"]
    assert len(second["meta_info"]["output_token_logprobs"]) == 3
    assert isinstance(server.generate(text=["a"], sampling_params=GREEDY), list)


def test_frames_are_cumulative_and_end_in_the_whole_reply(server):
    body = {"text": "Hi you", "sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 0, "rid": "same"}
    whole = server.generate(**body)
    with server.stream(**body) as frames:
        *early, last = frames
    for frame in early:
        assert frame["meta_info"]["finish_reason"] is None
        assert whole["text"].startswith(frame["text"])
        assert frame["output_ids"] == whole["output_ids"][: frame["meta_info"]["completion_tokens"]]
    for meta in (whole["meta_info"], last["meta_info"]):
        del meta["e2e_latency"], meta["timings"]
    assert last == whole


def test_seeded_samples_differ_and_repeat(server):
    params = {"n": 3, "sampling_seed": 5, "temperature": 1.2, "max_new_tokens": 8, "ignore_eos": True}
    whole = [reply["output_ids"] for reply in server.generate(text="Hello", sampling_params=params)]
    with server.stream(text="Hello", sampling_params=params) as frames:
        ends = sorted((frame["index"], frame["output_ids"]) for frame in frames if frame["meta_info"]["finish_reason"])
    assert len(set(map(tuple, whole))) == 3
    assert ends == list(enumerate(whole))


def test_unseeded_requests_differ(server):
    first, second = server.generate(text=["a", "a"], sampling_params={"max_new_tokens": 8, "ignore_eos": True})
    assert first["output_ids"] != second["output_ids"]


@pytest.mark.parametrize("name", ["temperature", "top_p"])
def test_a_nearly_zero_value_is_greedy(server, name):
    nearly = server.generate(text="Hello", sampling_params=GREEDY | {"temperature": 1, name: 1e-9})
    assert nearly["output_ids"] == server.generate(text="Hello", sampling_params=GREEDY)["output_ids"]


def test_a_stop_token_is_counted_but_not_shown(server):
    params = forced(RED, stop_token_ids=[RED], min_new_tokens=0, ignore_eos=True)
    trimmed = server.generate(text="a", sampling_params=params)
    assert (trimmed["text"], trimmed["output_ids"]) == ("", [RED])
    assert trimmed["meta_info"]["finish_reason"] == {"type": "stop", "matched": RED}
    assert server.generate(text="a", sampling_params=params | {"no_stop_trim": True})["text"] == " red"


def test_eos_stops_unless_it_is_ignored_or_too_early(server):
    assert server.generate(text="a", sampling_params=forced(EOS))["output_ids"] == [EOS]
    assert server.generate(text="a", sampling_params=forced(EOS, min_new_tokens=2))["output_ids"].index(EOS) == 2
    shown = server.generate(text="a", sampling_params=forced(EOS, ignore_eos=True, skip_special_tokens=False))
    assert shown["text"] == "<|im_end|>" * 4


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ({"stop": "ed re"}, " r"),
        ({"stop": ["ed re"], "no_stop_trim": True}, " red re"),
        ({"stop": "red sky"}, " red red red red"),
        ({"stop_regex": r"d( red){2}"}, " re"),
    ],
)
def test_text_stops_are_the_same_streamed_and_whole(server, stop, text):
    assert server.generate(text="a", sampling_params=forced(RED, **stop))["text"] == text
    with server.stream(text="a", sampling_params=forced(RED, **stop)) as frames:
        texts = [frame["text"] for frame in frames]
    assert texts[-1] == text


def test_logprobs_cover_the_prompt_and_the_output(server):
    options = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [RED, 9]}
    reply = server.generate(input_ids=[5, 6, 7], sampling_params=GREEDY, return_text_in_logprobs=True, **options)
    meta = reply["meta_info"]
    assert meta["input_token_logprobs"] == []
    assert [token for _, token, _ in meta["output_token_logprobs"]] == reply["output_ids"]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert meta["output_token_ids_logprobs"][0][0][1:] == [RED, " red"]

    ids = [5, 6, 7, *reply["output_ids"]]
    scored = server.generate(input_ids=ids, sampling_params={"max_new_tokens": 0}, logprob_start_len=2, **options)
    first, *rest = scored["meta_info"]["input_token_logprobs"]
    assert (scored["output_ids"], first, scored["meta_info"]["input_top_logprobs"][0]) == ([], [None, 7, None], None)
    for again, original in zip(rest, meta["output_token_logprobs"], strict=True):
        assert again[1] == original[1] and math.isclose(again[0], original[0], abs_tol=1e-4)


def test_the_prefix_cache_is_split_by_salt_and_emptied_by_a_flush(server):
    def cached(**extra):
        reply = server.generate(input_ids=list(range(900, 940)), sampling_params=GREEDY, **extra)
        return reply["meta_info"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="s"), cached(extra_key="s"), cached(cache_salt="s")] == [
        0,
        32,
        0,
        0,
        32,
    ]
    assert server.http.post("/flush_cache?timeout=60").text.startswith("Cache flushed.")
    assert cached() == 0


def test_the_whole_context_is_usable(server):
    prompt = [5] * 4090
    for params in ({"max_new_tokens": 6}, {"max_new_tokens": None}, {}):
        reply = server.generate(input_ids=prompt, sampling_params=params | {"ignore_eos": True})
        assert reply["meta_info"]["completion_tokens"] == 6


def test_nulls_and_neutral_values_pass(server):
    neutral = {"lora_path": [None], "image_data": None, "return_hidden_states": False, "routed_dp_rank": 0, "new": 1}
    params = GREEDY | {"json_schema": "", "regex": None, "stop": None, "top_k": None, "custom_params": None}
    reply = server.generate(text="a", input_ids=None, rid=None, priority=3, sampling_params=params, **neutral)
    assert len(reply["output_ids"]) == 8


def test_a_body_may_start_with_a_byte_order_mark(server):
    response = server.http.put("/generate", content='\ufeff{"text": "a",\r\n"sampling_params": {"max_new_tokens": 1}}')
    assert response.json()["meta_info"]["completion_tokens"] == 1


def test_tokenize_and_detokenize_take_batches(server):
    reply = server.post("/v1/tokenize", {"prompt": ["héllo 🌍", "x " * 3000]}).json()
    assert reply["count"] == [len(ids) for ids in reply["tokens"]] and reply["max_model_len"] == 4096
    assert server.post("/v1/detokenize", {"tokens": reply["tokens"]}).json() == {"text": ["héllo 🌍", "x " * 3000]}
