"""Tiny recurrent hybrids in the real engine: the same bits on every path, and a prefix cache that suits chats."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headrace import Engine
from tests.support.checkpoints import TINY_LLAMA
from tests.support.gateway import free_ports
from tests.support.hybrids import write_hybrid
from tests.support.server import Server
from tests.support.speculation import eager_drafting

PROMPTS = [random.Random(length).choices(range(3, 331), k=length) for length in (1, 16, 49, 100)]
NEW = 40
# Like Qwen3's, this template opens the answer with a reasoning marker, which it leaves out of earlier turns.
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


@pytest.fixture(scope="module", params=["qwen3_5", "nemotron_h", "lfm2"])
def model(request, tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp(request.param), request.param)


def launch(model, **flags):
    return Engine(**{"model_path": model, "skip_tokenizer_init": True, "threads": 1} | flags)


def ask(engine, prompts, new=NEW, **fields):
    """Returns the `meta_info` of each prompt's answer. Two tokens are favoured, so that n-grams repeat."""
    sampling = {"temperature": 1, "sampling_seed": 7, "max_new_tokens": new, "ignore_eos": True}
    sampling["logit_bias"] = {"5": 12, "6": 10}
    replies = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True, **fields)
    return [reply["meta_info"] for reply in replies]


def bits(metas):
    return [meta["output_token_logprobs"] for meta in metas]


def tokens_of(logprobs):
    return [token for _, token, _ in logprobs]


@pytest.fixture(scope="module")
def alone(model):
    """Each prompt's answer from one prefill chunk and plain decoding, with no other request and no cache."""
    with launch(model, disable_radix_cache=True, max_running_requests=1) as engine:
        return bits(ask(engine, PROMPTS))


@pytest.mark.parametrize("chunk", [1, 7, 512])
def test_batched_chunked_and_from_the_cache(model, alone, chunk):
    with launch(model, chunked_prefill_size=chunk, threads=2) as engine:
        assert bits(ask(engine, PROMPTS)) == alone
        again = ask(engine, PROMPTS)
    assert bits(again) == alone
    assert [meta["cached_tokens"] for meta in again] == [0, 0, 48, 96]


def test_from_every_checkpoint_of_an_answer(model, alone):
    with launch(model) as engine:
        ask(engine, PROMPTS[-1:])
        for known in (33, 20, 5):
            (meta,) = ask(engine, [PROMPTS[-1] + tokens_of(alone[-1][:known])], NEW - known)
            assert meta["output_token_logprobs"] == alone[-1][known:] and meta["cached_tokens"] >= 96


@pytest.mark.parametrize("disable_radix_cache", [False, True])
def test_after_a_retraction(model, alone, disable_radix_cache):
    with launch(model, max_total_tokens=144, disable_radix_cache=disable_radix_cache) as engine:
        metas = ask(engine, PROMPTS[:3] * 2)
    assert bits(metas) == alone[:3] * 2
    assert any(meta["num_retractions"] for meta in metas)


@pytest.mark.parametrize("draft", ["NGRAM", "the model itself", "other weights"])
def test_with_speculation(model, alone, tmp_path, draft):
    path = {"NGRAM": None, "the model itself": model}.get(draft, write_hybrid(tmp_path, "qwen3_5", seed=1))
    flags = {"speculative_algorithm": "STANDALONE" if path else draft, "speculative_draft_model_path": path}
    with eager_drafting(), launch(model, **flags) as engine:
        metas = ask(engine, PROMPTS)
        (resumed,) = ask(engine, [PROMPTS[-1] + tokens_of(alone[-1][:35])], NEW - 35)
    assert bits([*metas, resumed]) == [*alone, alone[-1][35:]]
    assert resumed["cached_tokens"] >= 112
    accepted, proposed = (sum(meta[f"spec_num_{name}_drafts"] for meta in metas) for name in ("correct", "proposed"))
    assert accepted > 0 and (accepted == proposed) == (path == model)


@pytest.mark.parametrize("disable_radix_cache", [False, True])
def test_in_a_session(model, alone, disable_radix_cache):
    with launch(model, disable_radix_cache=disable_radix_cache) as engine:
        session = {"id": engine.open_session(streaming=True)}
        (first,) = ask(engine, PROMPTS[-1:], 20, session_params=session)
        (second,) = ask(engine, [tokens_of(alone[-1][20:23])], NEW - 23, session_params=session)
    assert bits([first, second]) == [alone[-1][:20], alone[-1][23:]]
    assert second["cached_tokens"] == 112


def test_from_the_disk_cache_even_if_a_state_is_damaged(model, alone, tmp_path):
    flags = {"enable_hierarchical_cache": True, "hicache_storage_dir": tmp_path}
    with launch(model, **flags) as engine:
        ask(engine, PROMPTS[-1:])
    with launch(model, chunked_prefill_size=5, **flags) as engine:
        (meta,) = ask(engine, PROMPTS[-1:])
    assert (meta["output_token_logprobs"], meta["cached_tokens_details"]["storage"]) == (alone[-1], 96)

    sizes = {file: file.stat().st_size for file in tmp_path.glob("*.kv")}
    page_size = max(set(sizes.values()), key=list(sizes.values()).count)
    for file in (file for file, size in sizes.items() if size != page_size):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    with launch(model, **flags) as engine:
        (meta,) = ask(engine, PROMPTS[-1:])
    assert (meta["output_token_logprobs"], meta["cached_tokens"]) == (alone[-1], 0)


def test_across_a_prefill_and_a_decode_worker(model, alone):
    (port,) = free_ports(1)
    peer = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}
    with (
        eager_drafting(),
        launch(
            model, disaggregation_mode="prefill", disaggregation_bootstrap_port=port, chunked_prefill_size=24
        ) as prefill,
        launch(model, disaggregation_mode="decode", speculative_algorithm="NGRAM") as decode,
        ThreadPoolExecutor(2) as pool,
    ):
        for room, cached in ((0, 0), (100, 96)):
            calls = [pool.submit(ask, each, PROMPTS, bootstrap_room=room, **peer) for each in (prefill, decode)]
            _, metas = (call.result() for call in calls)
            assert bits(metas) == alone and metas[-1]["cached_tokens"] == cached
            assert not any(meta["num_retractions"] for meta in metas)


def test_an_embedding_is_the_same_chunked_and_from_the_cache(model):
    with launch(model, is_embedding=True, disable_radix_cache=True) as engine:
        whole = [engine.encode(input_ids=prompt)["embedding"] for prompt in PROMPTS]
    with launch(model, is_embedding=True, chunked_prefill_size=7) as engine:
        for _ in range(2):
            assert [reply["embedding"] for reply in engine.encode(input_ids=PROMPTS)] == whole


def test_a_recurrent_model_drafts_for_one_with_only_kv(tmp_path):
    target = write_hybrid(tmp_path / "target", "granite_hybrid", layer_types=["attention"] * 3)
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": write_hybrid(tmp_path, "lfm2")}
    with launch(target) as plain, eager_drafting(), launch(target, **flags) as engine:
        metas = ask(engine, PROMPTS)
        assert bits(metas) == bits(ask(plain, PROMPTS))
    assert all(meta["spec_num_correct_drafts"] for meta in metas)


def test_a_model_with_only_recurrent_layers_has_a_prefix_cache_too(tmp_path):
    folder = write_hybrid(tmp_path / "model", "granite_hybrid", layer_types=["mamba"] * 3)
    flags = {"enable_hierarchical_cache": True, "hicache_storage_dir": tmp_path / "kv"}
    with launch(folder, **flags) as engine:
        metas = [*ask(engine, PROMPTS[-1:]), *ask(engine, PROMPTS[-1:])]
    with launch(folder, **flags) as engine:
        metas += ask(engine, PROMPTS[-1:])
    assert [meta["cached_tokens"] for meta in metas] == [0, 96, 96]
    assert bits(metas) == bits(metas[:1]) * 3


def test_a_chat_server_with_no_flags_reuses_prefixes_and_reports_the_rest(tiny_model, tmp_path):
    sizes = {"vocab_size": TINY_LLAMA["vocab_size"], "max_position_embeddings": 2048}
    folder = write_hybrid(tmp_path / "model", "qwen3_5", **sizes)
    for file in Path(tiny_model).glob("*token*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    def say(role, words):
        return {"role": role, "content": " ".join(map(str, random.Random(words).choices(["cat", "dog"], k=words)))}

    with Server(folder) as server:

        def chat(messages, **fields):
            body = {"messages": messages, "max_tokens": 20, "ignore_eos": True, **fields}
            usage = server.http.post("/v1/chat/completions", json=body).json()["usage"]
            return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

        messages, previous = [say("system", 300)], 0
        for turn in range(4):
            messages += [say("assistant", 30)] * bool(turn) + [say("user", 40 + turn)]
            length, cached = chat(messages)
            assert cached > previous - 24  # a page, and the answer's header
            previous = length
        assert chat([messages[0], say("user", 90)])[1] >= 288
        assert server.metrics()("recomputed_tokens_total") <= 16

        before = server.metrics()("realtime_tokens_total", mode="prefill_compute")
        length, _ = chat([say("user", 200)], n=4)
        assert server.metrics()("realtime_tokens_total", mode="prefill_compute") - before <= length + 3 * 16

        ids = random.Random(0).choices(range(100, 1000), k=800)
        body = {"sampling_params": {"max_new_tokens": 1}}
        server.http.post("/generate", json=body | {"input_ids": ids})
        meta = server.http.post("/generate", json=body | {"input_ids": [*ids[:500], 50]}).json()["meta_info"]
        assert meta["cached_tokens"] + meta["recomputed_tokens"] == 496 and meta["recomputed_tokens"] <= 300

        overview, metric = server.http.get("/requests").json(), server.metrics()
        assert overview["recent"][0]["recomputed_tokens"] == meta["recomputed_tokens"]
        assert sum(each["recomputed_tokens"] for each in overview["recent"]) == metric("recomputed_tokens_total")
        states = overview["states"]
        assert states["used"] == metric("mamba_used_tokens") == metric("mamba_usage") == 0
        assert (states["cached"], states["free"]) == (
            metric("mamba_evictable_tokens"),
            metric("mamba_available_tokens"),
        )
        assert 0 < states["cached"] == states["capacity"] - states["free"]
