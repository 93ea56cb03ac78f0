"""Tokens and logprobs are plainly equal, whatever else the engine is doing. On real weights and native kernels."""

import random

import pytest

import headrace

rng = random.Random(0)
PREFIX = rng.choices(range(300, 20_000), k=50)
PROMPTS = [PREFIX + rng.choices(range(300, 20_000), k=length) for length in (1, 14, 31)]
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.1, "top_p": 0.9, "top_k": 200, "sampling_seed": 7},
    {"temperature": 0.8, "min_p": 0.01, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "sampling_seed": 8},
]
REQUESTS = [
    (prompt, {**sampling, "max_new_tokens": 24, "ignore_eos": True})
    for prompt, sampling in zip(PROMPTS, SAMPLING, strict=True)
]
OTHER_REQUESTS = [
    (rng.choices(range(300, 20_000), k=length), {"temperature": 1, "max_new_tokens": new, "ignore_eos": True})
    for length, new in [(3, 30), (90, 2), (17, 11), (1, 19), (40, 27), (5, 7)]
]


def ask(engine, requests, **options):
    prompts, sampling = zip(*requests, strict=True)
    return engine.generate(
        input_ids=prompts, sampling_params=sampling, return_logprob=True, top_logprobs_num=3, **options
    )


def answers(replies, side="output"):
    return [
        (reply["output_ids"], reply["meta_info"][f"{side}_token_logprobs"], reply["meta_info"][f"{side}_top_logprobs"])
        for reply in replies
    ]


def total(replies, field):
    return sum(reply["meta_info"][field] for reply in replies)


@pytest.fixture(scope="module")
def alone(smollm):
    with headrace.Engine(model_path=smollm, threads=2, disable_radix_cache=True) as engine:
        return [ask(engine, [request], logprob_start_len=0)[0] for request in REQUESTS]


@pytest.fixture(scope="module")
def engine(smollm):
    with headrace.Engine(model_path=smollm, threads=2) as engine:
        yield engine


def test_batched_with_other_requests(engine, alone):
    replies = ask(engine, OTHER_REQUESTS[:3] + REQUESTS + OTHER_REQUESTS[3:] + REQUESTS[:1] * 8)
    assert answers(replies[3:6]) == answers(alone)
    assert answers(replies[9:]) == answers(alone[:1]) * 8


def test_cached(engine, alone):
    ask(engine, REQUESTS)
    replies = ask(engine, REQUESTS)
    assert total(replies, "cached_tokens") == 48 + 48 + 80
    assert answers(replies) == answers(alone)


def test_a_decoded_token_has_the_same_logprob_when_it_comes_back_in_a_prompt(engine, alone):
    (prompt, _), first = REQUESTS[0], alone[0]
    [again] = ask(engine, [(prompt + first["output_ids"], {"max_new_tokens": 0})], logprob_start_len=len(prompt) - 1)
    assert again["meta_info"]["input_token_logprobs"][1:] == first["meta_info"]["output_token_logprobs"]


@pytest.mark.parametrize(("chunk", "threads"), [(7, 1), (33, 3)])
def test_chunked_and_on_other_thread_counts(smollm, alone, chunk, threads):
    with headrace.Engine(model_path=smollm, chunked_prefill_size=chunk, threads=threads) as engine:
        replies = ask(engine, OTHER_REQUESTS[:1] + REQUESTS, logprob_start_len=0)[1:]
    assert answers(replies) == answers(alone)
    assert answers(replies, "input") == answers(alone, "input")


@pytest.mark.parametrize(("disable_radix_cache", "pool"), [(False, 160), (True, 256)])
def test_retracted(smollm, alone, disable_radix_cache, pool):
    with headrace.Engine(model_path=smollm, max_total_tokens=pool, disable_radix_cache=disable_radix_cache) as engine:
        replies = ask(engine, REQUESTS)
    assert total(replies, "num_retractions") > 0
    assert answers(replies) == answers(alone)
