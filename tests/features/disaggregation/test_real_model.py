"""A real model split over a real connection gives the same bits as a single engine."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest

from headrace import Engine
from tests.support.adapters import write_adapter
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.gateway import free_ports
from tests.support.server import wait_until
from tests.support.speculation import eager_drafting

WITH_LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5, 9]}
# The grammar allows any digit, so the first token is the whole value, and some samples fail its check.
ODD_DIGIT = '{"type": "integer", "minimum": 0, "maximum": 9, "not": {"multipleOf": 2}}'


def prompt(length, stem=0):
    return [300 + stem + 37 * position % 259 for position in range(length)]


class Engines:
    def __init__(self, single, prefill, decode, port):
        self.single, self.prefill, self.decode = single, prefill, decode
        self._port, self._rooms = port, count(0, 100)

    def split(self, **request):
        """Returns the prefill worker's reply and the decode worker's."""
        peer = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self._port, "bootstrap_room": next(self._rooms)}
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda engine: engine.generate(**request, **peer), [self.prefill, self.decode]))


@pytest.fixture(scope="module", params=["early", "prefill_complete"])
def engines(request, tiny_model, tmp_path_factory):
    (port,) = free_ports(1)
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)
    common = {"model_path": tiny_model, "enable_lora": True, "max_total_tokens": 512, "threads": 1}
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_model}
    prefill = {"disaggregation_bootstrap_port": port, "chunked_prefill_size": 24, "optimistic_prefill_attempts": 1}
    decode = {"disaggregation_decode_allocation_policy": request.param, **(drafts if request.param == "early" else {})}
    with ExitStack() as stack:
        stack.enter_context(eager_drafting())
        roles = [{}, {"disaggregation_mode": "prefill", **prefill}, {"disaggregation_mode": "decode", **decode}]
        started = [stack.enter_context(Engine(**common, **role)) for role in roles]
        for engine in started:
            assert engine.load_lora_adapter("style", adapter).success
        yield Engines(*started, port)
        wait_until(lambda: all(engine.flush_cache().success for engine in started))


def answers(replies):
    listed = replies if isinstance(replies, list) else [replies]
    return [
        (reply["text"], {k: v for k, v in reply["meta_info"].items() if k.startswith(("output_", "finish_reason"))})
        for reply in listed
    ]


@pytest.mark.parametrize(
    ("sampling", "fields"),
    [
        ({"temperature": 0}, {}),
        ({"temperature": 0}, {"lora_path": "style"}),
        ({"temperature": 1, "sampling_seed": 5, "n": 3}, {}),
        ({"temperature": 1, "sampling_seed": 5, "regex": "[a-z]{9}[0-9]{9}"}, {"lora_path": "style"}),
        ({"temperature": 1, "sampling_seed": 5, "n": 6, "json_schema": ODD_DIGIT}, {}),
        ({"temperature": 0, "frequency_penalty": 1.5, "repetition_penalty": 1.3, "min_new_tokens": 3}, {}),
    ],
    ids=["greedy", "adapter", "samples", "grammar", "checked values", "penalties"],
)
def test_the_answer_is_one_engines(engines, sampling, fields):
    request = {"input_ids": prompt(70), "sampling_params": {"max_new_tokens": 20} | sampling, **WITH_LOGPROBS, **fields}
    expected = answers(engines.single.generate(**request))
    assert answers(engines.split(**request)[1]) == expected
    assert all(meta["output_token_logprobs"] for _, meta in expected)


def test_the_prefill_worker_returns_prompt_logprobs(engines):
    request = {
        "input_ids": prompt(70),
        "sampling_params": {"max_new_tokens": 3},
        "logprob_start_len": 0,
        **WITH_LOGPROBS,
    }
    scored, expected = engines.split(**request)[0]["meta_info"], engines.single.generate(**request)["meta_info"]
    for field in "input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs":
        assert scored[field] == expected[field] and len(expected[field]) == 70


@pytest.mark.parametrize("family", ["mistral", "gemma3", "deepseek_v32"])
def test_a_model_with_windows_or_an_indexer_gives_one_engines_answer(tmp_path, family):
    config, (port,) = TINY_LLAMA | {"vocab_size": 600} | FAMILIES[family], free_ports(1)
    model = write_checkpoint(tmp_path, config, random_weights(config))
    common = {"model_path": model, "skip_tokenizer_init": True, "max_total_tokens": 512, "threads": 1}
    small = {"swa_full_tokens_ratio": 0.01, "chunked_prefill_size": 24}
    prefill = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": port, **small}
    decode = {"disaggregation_mode": "decode", "context_length": 400, **small}
    with ExitStack() as stack:
        engines = Engines(*(stack.enter_context(Engine(**common, **role)) for role in ({}, prefill, decode)), port)
        for length in (5, 32, 200):
            sampling = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
            request = {"input_ids": prompt(length), "sampling_params": sampling, "return_logprob": True}
            got, due = engines.split(**request)[1]["meta_info"], engines.single.generate(**request)["meta_info"]
            assert (got["output_token_logprobs"], got["num_retractions"]) == (due["output_token_logprobs"], 0)


def test_four_long_answers_in_a_small_pool_are_one_engines(engines):
    sampling = {"temperature": 0, "max_new_tokens": 300, "ignore_eos": True}
    request = {"input_ids": [prompt(20, stem) for stem in range(4)], "sampling_params": sampling}
    replies = engines.split(**request)[1]
    assert answers(replies) == answers(engines.single.generate(**request))
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
