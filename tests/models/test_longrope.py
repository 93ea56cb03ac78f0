"""LongRoPE matches transformers at every length, and gives the same bits however a request is scheduled."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModel

from headrace import Engine
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import ScheduledRequest
from tests.support.checkpoints import LONGROPE_PHI, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.gateway import free_ports
from tests.support.oracle import load_oracle
from tests.support.plans import FLOAT32_SET, load, run
from tests.support.server import Server
from tests.support.speculation import eager_drafting

CONFIG = TINY_LLAMA | LONGROPE_PHI | {"vocab_size": 331}
ORIGINAL = CONFIG["original_max_position_embeddings"]
TEXT = np.random.default_rng(0).integers(331, size=100).tolist()
# One request stays short, one ends exactly at the limit, three cross it, and two are long from the start.
PROMPTS = [TEXT[:length] for length in (20, ORIGINAL - 11, ORIGINAL - 10, 60, ORIGINAL, ORIGINAL + 1, 100)]
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
WITH_LOGPROBS = {"sampling_params": GREEDY, "return_logprob": True}
# With float16 weights, every CPU keeps activations in float32.
FLAGS = {"skip_tokenizer_init": True, "dtype": "float16", "threads": 1, "max_total_tokens": 2048}


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("phi"), CONFIG, random_weights(CONFIG))


@pytest.fixture(scope="module")
def server(phi):
    with Server(phi, "--skip-tokenizer-init", "--dtype", "float16", "--max-total-tokens", 2048) as server:
        yield server
        server.assert_healthy()


@pytest.fixture(scope="module")
def alone(server):
    return answers(
        server.generate(input_ids=each, cache_salt=f"alone {len(each)}", **WITH_LOGPROBS) for each in PROMPTS
    )


def answers(replies):
    return [[tuple(scored[:2]) for scored in reply["meta_info"]["output_token_logprobs"]] for reply in replies]


def counts(replies, field):
    return [reply["meta_info"][field] for reply in replies]


def logprobs_of(oracle, tokens):
    with torch.no_grad():
        return oracle(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


@pytest.mark.parametrize("index", range(len(PROMPTS)))
def test_each_logprob_matches_transformers_on_the_sequence_so_far(phi, server, alone, index):
    oracle, prompt, (logprobs, tokens) = load_oracle(phi), PROMPTS[index], zip(*alone[index], strict=True)
    expected = [logprobs_of(oracle, [*prompt, *tokens[:at]])[-1, token] for at, token in enumerate(tokens)]
    assert np.abs(np.subtract(logprobs, expected)).max() < 0.02

    scored = server.generate(input_ids=prompt, logprob_start_len=0, **WITH_LOGPROBS)["meta_info"][
        "input_token_logprobs"
    ]
    expected = logprobs_of(oracle, prompt)[np.arange(len(prompt) - 1), prompt[1:]]
    assert np.abs([each[0] for each in scored[1:]] - expected).mean() < 0.004
    assert not [line for line in server.log if "rope" in line and "WARNING" in line]


def test_the_two_sets_of_factors_differ_and_one_step_holds_both(phi):
    def scheduled(batch_slot, long_rope):
        return ScheduledRequest(
            batch_slot,
            batch_slot,
            0,
            TEXT[:30],
            ([2 * batch_slot, 2 * batch_slot + 1],),
            Sampler(),
            LogprobOptions(),
            long_rope=long_rope,
        )

    logprobs = []
    for backend in ("reference", FLOAT32_SET):
        result = run(load(phi, backend, skip_tokenizer_init=True)[0], scheduled(0, False), scheduled(1, True))
        logprobs.append([result.logprobs[batch_slot][0].logprob for batch_slot in range(2)])
    assert np.abs(np.subtract(*logprobs)).max() < 0.01 < 0.05 < abs(np.subtract(*logprobs[0]))


def test_in_one_batch_and_then_from_the_prefix_cache(server, alone):
    first, second = (server.generate(input_ids=PROMPTS, cache_salt="batch", **WITH_LOGPROBS) for _ in range(2))
    assert answers(first) == answers(second) == alone
    assert counts(second, "cached_tokens") == [(len(prompt) - 1) // 16 * 16 for prompt in PROMPTS]
    assert counts(second, "num_retractions") == [0, 0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("order", [(0, -1), (-1, 0)])
def test_short_and_long_texts_share_no_kv(server, alone, order):
    replies = [server.generate(input_ids=PROMPTS[at], cache_salt=str(order), **WITH_LOGPROBS) for at in order]
    assert counts(replies, "cached_tokens") == [0, 0]
    assert answers(replies) == [alone[at] for at in order]


def test_a_session_that_outgrows_the_original_length(server):
    session, last = {"id": server.post("/open_session", {"capacity_of_str_len": 1000}).json()}, {}
    for cached in (0, 0, 80):
        reply = server.generate(
            input_ids=TEXT[-34:], session_params=session | last, return_prompt_token_ids=True, **WITH_LOGPROBS
        )
        plain = server.generate(
            input_ids=reply["prompt_token_ids"], cache_salt=reply["meta_info"]["id"], **WITH_LOGPROBS
        )
        assert (answers([reply]), reply["meta_info"]["cached_tokens"]) == (answers([plain]), cached)
        last = {"rid": reply["meta_info"]["id"]}
    server.post("/close_session", {"session_id": session["id"]})


@pytest.mark.parametrize(
    "flags",
    [
        {"chunked_prefill_size": 7, "max_total_tokens": 128},
        {"disable_radix_cache": True, "max_total_tokens": 176},
        {"speculative_algorithm": "STANDALONE"},
    ],
    ids=["chunked", "uncached", "drafted"],
)
def test_chunked_short_of_memory_and_with_draft_tokens(phi, alone, flags):
    drafts = {"speculative_draft_model_path": phi} if "speculative_algorithm" in flags else {}
    with eager_drafting(), Engine(model_path=phi, **FLAGS | flags | drafts) as engine:
        replies = engine.generate(input_ids=PROMPTS, **WITH_LOGPROBS)
    assert answers(replies) == alone
    assert not drafts or all(counts(replies, "spec_accept_rate"))


def test_from_hicache(phi, alone, tmp_path):
    hicache = {"enable_hierarchical_cache": True, "hicache_storage_dir": tmp_path}
    for order, cached in ((-1,), [0]), ((0, -1), [0, 96]), ((0,), [16]):
        with Engine(model_path=phi, **FLAGS, **hicache) as engine:
            replies = [engine.generate(input_ids=PROMPTS[at], **WITH_LOGPROBS) for at in order]
        assert answers(replies) == [alone[at] for at in order]
        assert counts(replies, "cached_tokens") == cached


def test_across_a_prefill_and_a_decode_worker(phi, alone):
    (port,) = free_ports(1)
    rooms = list(range(len(PROMPTS)))
    bootstrap = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": rooms}
    with (
        Engine(model_path=phi, **FLAGS, disaggregation_mode="prefill", disaggregation_bootstrap_port=port) as prefill,
        Engine(model_path=phi, **FLAGS, disaggregation_mode="decode") as decode,
        ThreadPoolExecutor(2) as pool,
    ):
        _, replies = pool.map(
            lambda engine: engine.generate(input_ids=PROMPTS, **WITH_LOGPROBS, **bootstrap), [prefill, decode]
        )
    assert answers(replies) == alone


def test_an_embedding_follows_its_inputs_length(phi):
    oracle, prompts = AutoModel.from_pretrained(phi, dtype=torch.float32), [TEXT[:ORIGINAL], TEXT]
    with Engine(model_path=phi, is_embedding=True, chunked_prefill_size=24, **FLAGS) as engine:
        replies = engine.encode(input_ids=prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            expected = oracle(torch.tensor([prompt])).last_hidden_state[0, -1]
        assert torch.cosine_similarity(torch.tensor(reply["embedding"]), expected, 0) > 0.9999
