"""Diffusion models over HTTP, on the native kernels."""

import json

import numpy as np
import openai
import pytest

from tests.api.grpc.test_kv_events import Router
from tests.api.grpc.worker import Worker
from tests.support.checkpoints import TINY_LLAMA, write_tiny_llama
from tests.support.diffusion import DIFFUSION, MASK
from tests.support.repeats import processor
from tests.support.server import Server, wait_until

CHAT = {"model": "any", "messages": [{"role": "user", "content": "Why does the wheel turn?"}], "max_tokens": 10}
TOOLS = [{"type": "function", "function": {"name": "grind", "parameters": {"type": "object"}}}]
# Among so few tokens a random model is sometimes confident, so denoising steps unmask different numbers of positions.
FEW = {"logit_bias": dict.fromkeys(map(str, range(260, 266)), 30), "ignore_eos": True, "temperature": 0}


def write(folder, family):
    folder = write_tiny_llama(folder, **DIFFUSION[family], mask_token_id=MASK, max_position_embeddings=131072)
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.05}))
    return folder


@pytest.fixture(scope="module")
def sdar_server(tmp_path_factory):
    with Server(write(tmp_path_factory.mktemp("sdar"), "sdar"), "--max-total-tokens", 131072) as server:
        yield server


@pytest.fixture
def sdar(sdar_server):
    yield sdar_server
    sdar_server.assert_healthy()


def test_a_stream_brings_a_block_at_a_time(sdar):
    body = {"input_ids": [5, 6, 7, 8, 9], "sampling_params": FEW | {"max_new_tokens": 13}}
    before = sdar.metrics()("realtime_tokens_total", mode="decode")
    with sdar.stream(**body) as frames:
        lengths = [len(frame["output_ids"]) for frame in frames]
    assert lengths[-1] == 13 and set(lengths) <= {3, 7, 11, 13}  # a slow reader gets several at once
    assert sdar.metrics()("realtime_tokens_total", mode="decode") - before == 13


def test_a_stop_string_cuts_a_block(sdar):
    body = {"text": "The mill", "sampling_params": {"temperature": 0, "max_new_tokens": 12}}
    whole = sdar.generate(**body)
    stop = sdar.post("/detokenize", {"tokens": whole["output_ids"][3:4]}).json()["text"]
    cut = sdar.generate(**body | {"sampling_params": body["sampling_params"] | {"stop": stop}})
    assert cut["text"] == whole["text"].partition(stop)[0]
    assert cut["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}


def test_the_mask_is_never_written_and_a_minimum_length_holds(sdar):
    sampling = {"temperature": 0, "logit_bias": {str(MASK): 100, "2": 50}, "min_new_tokens": 6}
    tokens = sdar.generate(input_ids=[MASK, MASK], sampling_params=sampling)["output_ids"]
    assert (len(tokens), tokens[-1], {MASK, 2} & set(tokens[:-1])) == (7, 2, set())
    sampling["stop_token_ids"] = [token for token in range(TINY_LLAMA["vocab_size"]) if token != MASK]
    assert sdar.post("/generate", {"text": "a", "sampling_params": sampling}).status_code == 400


def test_the_openai_client_chats_and_gets_logprobs(sdar):
    with openai.OpenAI(base_url=f"{sdar.url}/v1", api_key="none") as client:
        asked = CHAT | {"seed": 3, "tools": TOOLS}
        reply = client.chat.completions.create(**asked, n=2, logprobs=True, top_logprobs=2)
        chunks = client.chat.completions.create(**asked, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    first, second = reply.choices
    assert streamed == first.message.content != second.message.content
    assert [len(each.top_logprobs) for each in first.logprobs.content] == [2] * 10


def test_a_session_goes_on_from_its_cached_blocks(sdar):
    session = {"id": sdar.post("/open_session", {"capacity_of_str_len": 1000}).json()}
    sampling, prompt = FEW | {"max_new_tokens": 14}, list(range(300, 330))
    first = sdar.generate(input_ids=prompt, sampling_params=sampling, session_params=session)
    following = session | {"rid": first["meta_info"]["id"]}
    second = sdar.generate(input_ids=[7], sampling_params=sampling, session_params=following)
    whole = sdar.generate(input_ids=[*prompt, *first["output_ids"], 7], sampling_params=sampling, cache_salt="cold")
    assert (second["output_ids"], second["meta_info"]["cached_tokens"]) == (whole["output_ids"], 32)
    sdar.post("/close_session", {"session_id": session["id"]})


def test_a_request_shows_in_its_list_until_it_is_aborted(sdar):
    with sdar.stream(input_ids=[5], rid="endless", sampling_params=FEW | {"max_new_tokens": 131_000}) as frames:
        next(frames)
        assert (sdar.load()["queues"]["dllm"], sdar.metrics()("num_running_reqs")) == (1, 1)
        assert sdar.post("/flush_cache", {}).status_code == 400
        sdar.post("/pause_generation", {"mode": "retract"})
        wait_until(lambda: sdar.load()["num_used_tokens"] == 0)
        sdar.post("/continue_generation", {})
        wait_until(lambda: sdar.load()["queues"]["dllm"])
        sdar.post("/abort_request", {"rid": "endless"})
        *_, last = frames
    assert (last["meta_info"]["finish_reason"]["type"], len(last["output_ids"]) % 4) == ("abort", 3)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/generate", {"text": "a", "sampling_params": {"repetition_penalty": 1.1}}, "`repetition_penalty`"),
        ("/generate", {"text": "a", "sampling_params": {"regex": "a+"}}, "`regex`"),
        ("/generate", {"text": "a b", "return_logprob": True, "logprob_start_len": 0}, "`logprob_start_len`"),
        ("/v1/completions", {"model": "any", "prompt": "a b", "echo": True, "logprobs": 1}, "Scoring the prompt"),
        ("/v1/chat/completions", CHAT | {"frequency_penalty": 0.5}, "`frequency_penalty`"),
        (
            "/v1/chat/completions",
            CHAT | {"custom_logit_processor": processor(), "custom_params": {"ngram_size": 3, "window_size": 9}},
            "`custom_logit_processor`",
        ),
        ("/v1/chat/completions", CHAT | {"presence_penalty": 0.5, "stream": True}, "`presence_penalty`"),
        ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_object"}}, "`response_format`"),
        ("/v1/chat/completions", CHAT | {"tools": TOOLS, "tool_choice": "required"}, "`tool_choice`"),
        ("/v1/chat/completions", CHAT | {"tools": TOOLS, "parallel_tool_calls": False}, "`parallel_tool_calls"),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}, "Scoring the next token"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(sdar, path, body, named):
    response = sdar.post(path, body)
    assert response.status_code == 400
    assert named in response.text and "diffusion model" in response.text


def test_the_same_answer_alone_and_in_a_batch_with_retractions(tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("threshold: 0.4\nedit_threshold: 0.6\nmax_post_edit_steps: 2\n")
    flags = ["--dllm-algorithm", "JointThreshold", "--dllm-algorithm-config", settings, "--threads", 2]
    flags += ["--max-total-tokens", 320, "--chunked-prefill-size", 70]
    stem = np.random.default_rng(0).integers(1000, size=100).tolist()
    prompts = [stem[:length] + [length] * 9 for length in (1, 16, 23, 50, 64, 100)]
    seeded = {"temperature": 0.7, "top_k": 4, "sampling_seed": 5}
    samplings = [FEW | {"max_new_tokens": 110} | (seeded if index % 2 else {}) for index in range(len(prompts))]

    with Server(write(tmp_path / "model", "llada2_moe"), *flags) as server:

        def ask(**body):
            return server.generate(**body, return_logprob=True, top_logprobs_num=2)

        pairs = enumerate(zip(prompts, samplings, strict=True))
        alone = [ask(input_ids=ids, sampling_params=each, cache_salt=str(index)) for index, (ids, each) in pairs]
        crowd = ask(input_ids=prompts, sampling_params=samplings)
        server.assert_healthy()
    for field in ("output_token_logprobs", "output_top_logprobs"):
        assert [each["meta_info"][field] for each in crowd] == [each["meta_info"][field] for each in alone]
    assert any(each["meta_info"]["num_retractions"] for each in crowd)
    assert {each["meta_info"]["cached_tokens"] % 32 for each in crowd} == {0}
    assert any(each["meta_info"]["cached_tokens"] for each in crowd)


def test_a_gateway_can_mirror_blocks_that_differ_only_in_their_second_page(tmp_path):
    prompts = [[*range(100, 116), *[token] * 16, 7] for token in (5, 6)]
    with Worker(write(tmp_path, "llada2_moe"), "--max-total-tokens", 256, "--threads", 1) as worker:
        router = Router(worker)
        for prompt in prompts:
            reply = worker.complete(prompt)
            assert (len(reply.output_ids), reply.cached_tokens) == (4, 0)
            router.read_until_cached(prompt)
        assert len(router.prefixes) == 4
