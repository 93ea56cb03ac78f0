"""Embeddings and scores through `headrace.Engine`."""

import asyncio
import math

import pytest

from headrace import Engine
from headrace.core.errors import RequestError
from headrace.core.messages import AbortReq
from headrace.service.pooling import split
from headrace.service.service import Service
from tests.support.checkpoints import write_tiny_llama
from tests.support.embedders import MARCO, write_modules

TEXT = "One sentence, said again and again. " * 8


def test_last_token_pooling_works_with_chunked_prefill_and_the_prefix_cache(tiny_model):
    with Engine(model_path=tiny_model, is_embedding=True, disable_radix_cache=True) as plain:
        expected = plain.encode(TEXT)["embedding"]
        with pytest.raises(TypeError, match="dimension'"):
            plain.encode(TEXT, dimension=3)
    with Engine(model_path=tiny_model, is_embedding=True, chunked_prefill_size=7) as engine:
        first, (again, _) = engine.encode(TEXT), asyncio.run(engine.async_encode([TEXT, "Another"]))
        assert engine.get_server_info()["chunked_prefill_size"] == 7
    assert first["embedding"] == again["embedding"] == expected
    assert (first["meta_info"]["cached_tokens"], again["meta_info"]["cached_tokens"]) == (0, 64)
    assert math.hypot(*expected) == pytest.approx(1)


def test_mean_pooling_runs_unchunked_and_without_the_prefix_cache(tmp_path):
    files = {"sentence_bert_config.json": {"max_seq_length": 100, "do_lower_case": True}}
    folder = write_modules(write_tiny_llama(tmp_path), {"pooling_mode": "mean"}, files=files)
    with Engine(model_path=str(folder), is_embedding=True, chunked_prefill_size=7) as engine:
        alone, batch = engine.encode(TEXT), engine.encode([TEXT, TEXT.upper(), TEXT])
    assert [(reply["embedding"], reply["meta_info"]["cached_tokens"]) for reply in batch] == [
        (alone["embedding"], 0)
    ] * 3
    assert math.hypot(*alone["embedding"]) != pytest.approx(1)


def test_rerank_keeps_the_order_and_applies_the_checkpoints_activation():
    pairs = [["Where is Paris?", "Cats purr."], ("Where is Paris?", "Paris is in France.")]
    with Engine(model_path=MARCO) as engine:
        logits = [reply["embedding"] for reply in engine.rerank(pairs)]
    with Engine(model_path=MARCO, json_model_override_args={"sbert_ce_default_activation_function": None}) as engine:
        scores = [reply["embedding"] for reply in engine.rerank(pairs)]
    assert logits[0] < 0 < logits[1]
    assert scores == pytest.approx([1 / (1 + math.exp(-logit)) for logit in logits])


def test_scores_ignore_the_servers_preferred_sampling(tiny_model):
    preferred = {"temperature": 0.3, "n": 2, "logit_bias": {"5": 9}, "regex": "a+"}
    with Engine(model_path=tiny_model) as engine:
        expected = engine.score([7, 8], [[9], [10, 11]], [5, 6])
    with Engine(model_path=tiny_model, preferred_sampling_params=preferred) as engine:
        assert asyncio.run(engine.async_score([7, 8], [[9], [10, 11]], [5, 6])) == expected
    assert ([len(row) for row in expected.scores], expected.prompt_tokens) == ([2, 2], 7)


def test_a_large_batch_runs_in_parts_with_the_same_results(tiny_model, monkeypatch):
    items, ids = [[token] for token in range(9, 16)], list("abcdefg")
    with Engine(model_path=tiny_model) as engine:
        whole = engine.score([7] * 20, items, [5, 6])
        calls, submit = [], Service.submit
        monkeypatch.setattr(Service, "submit", lambda service, call: calls.append(call) or submit(service, call))
        monkeypatch.setattr(split, "MAX_PART_SIZE", 70)
        assert engine.score([7] * 20, items, [5, 6], rid=ids) == whole
        with pytest.raises(ValueError, match="`rid` has 6 items for 7 prompts"):
            engine.score([7] * 20, items, [5, 6], rid=ids[1:])
    assert [call.rid for call in calls] == [ids[:3], ids[3:6], ids[6:]]


def test_an_abort_between_two_parts_ends_the_call(tiny_model, monkeypatch):
    submit = Service.submit

    def abort_before_the_second(service, call):
        if call.first_index:
            service.abort(AbortReq("job"))
        return submit(service, call)

    monkeypatch.setattr(split, "MAX_PART_PROMPTS", 1)
    monkeypatch.setattr(Service, "submit", abort_before_the_second)
    with Engine(model_path=tiny_model) as engine, pytest.raises(RequestError, match="aborted"):
        engine.score([7], [[8], [9]], [5], rid="job")


def test_a_salt_keeps_embeddings_apart_in_the_cache(tiny_model):
    with Engine(model_path=tiny_model, is_embedding=True) as engine:
        cached = [engine.encode(TEXT, cache_salt=salt)["meta_info"]["cached_tokens"] for salt in "aba"]
    assert cached == [0, 0, 64]


def test_a_drain_lets_a_call_finish_its_parts(tiny_model, monkeypatch):
    submit, drains = Service.submit, []

    async def drain_before_the_second(service, call):
        if call.first_index:
            drains.append(asyncio.create_task(service.drain()))
            await asyncio.sleep(0.1)
            assert service.refusal and not drains[0].done()
        return await submit(service, call)

    monkeypatch.setattr(split, "MAX_PART_PROMPTS", 1)
    monkeypatch.setattr(Service, "submit", drain_before_the_second)
    with Engine(model_path=tiny_model) as engine:
        assert len(engine.score([7], [[8], [9]], [5]).scores) == 2
