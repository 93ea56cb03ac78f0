"""A tiny checkpoint, loaded as a server loads it, through the real scheduler and step loop."""

from collections import defaultdict
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from headrace.backends.cuda import CudaBackend
from headrace.backends.cuda.warmup import warmup_batches
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.constraint import Grammar
from headrace.core.messages import Aborted, AbortReq, GenerateReq, Stopped, SubmitReq
from headrace.core.sampling import LogprobOptions, Sampler, StopRule
from headrace.engine.launch import make_loop
from headrace.features.speculative.costs import DraftCostRatio, StepCosts
from headrace.features.speculative.launch import load_models
from headrace.text.tokenizer import dummy_tokenizer
from tests.backends.cuda.rig import ON_GPU, device, one_warmup_batch
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint

POISON = 299  # its embedding is NaN
CONFIG = TINY_LLAMA | {"vocab_size": 300, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
NO_POISON = ((POISON, -100.0),)
LOGPROBS = LogprobOptions()


class Engine:
    """An engine whose loop the test steps itself."""

    def __init__(self, folder, backend, warm=ON_GPU, **flags):
        sizes = {"max_total_tokens": 80, "max_running_requests": 4, "chunked_prefill_size": 12, "dtype": "float32"}
        self._args = ModelArgs(model_path=str(folder), **sizes | flags)
        with patch("headrace.backends.cuda.backend.warmup_batches", warmup_batches if warm else one_warmup_batch):
            self.runner, *drafts = load_models(self._args, backend)
        self.info = self.runner.info
        self._serials = count()
        self._outputs = defaultdict(list)
        self.loop = make_loop(self._args, self.runner, self._deliver, drafts)

    def submit(self, prompt, sampler, stop, **fields):
        serial = next(self._serials)
        self.loop.handle(SubmitReq([GenerateReq(serial, f"r{serial}", prompt, sampler, stop, **fields)]))
        return serial

    def answer(self, serial):
        while not any(output.finish_info for output in self._outputs[serial]):
            assert self.loop.step() or self.loop.changed.wait(60)
        while self.loop.step():
            pass
        outputs = self._outputs[serial]
        scored = [each for output in outputs for each in (output.prompt_logprobs or []) + (output.logprobs or [])]
        return SimpleNamespace(
            tokens=[token for output in outputs for token in output.tokens],
            logprobs=[each.logprob for each in scored],
            finish_info=outputs[-1].finish_info,
            cached=outputs[-1].cached_tokens,
            retractions=outputs[-1].num_retractions,
        )

    def answers(self, requests):
        return list(map(self.answer, [self.submit(*request[:3], **request[3]) for request in requests]))

    def _deliver(self, update):
        for output in update.outputs:
            self._outputs[output.serial].append(output)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    weights = random_weights(CONFIG)
    weights["model.embed_tokens.weight"][POISON] = np.nan
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG, weights)
    dummy_tokenizer(300)._backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def gpu():
    return device()


@pytest.fixture(scope="module")
def engine(folder, gpu):
    return Engine(folder, CudaBackend(gpu, deterministic=False, graph_limit=4))


@pytest.fixture
def reference(folder):
    return Engine(folder, ReferenceBackend())


def prompt(length, seed):
    return np.random.default_rng(seed).integers(3, POISON, length).tolist()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.tokens, ours.finish_info.reason) == (theirs.tokens, theirs.finish_info.reason)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-2)


def competing_requests():
    """Three requests that outgrow the pool's five pages."""
    penalties = Sampler(frequency_penalty=-2, repetition_penalty=1.2, logit_bias=NO_POISON)
    return [
        (prompt(13, 0), penalties, StopRule(9), {"logprobs": LOGPROBS}),
        (prompt(14, 1), Sampler(0.3, seed=5, logit_bias=NO_POISON), StopRule(7), {"logprobs": LOGPROBS}),
        (prompt(15, 2), Sampler(logit_bias=NO_POISON), StopRule(6), {"logprobs": LogprobOptions(prompt_start=10)}),
    ]


def test_overlapped_steps_with_penalties_and_retraction_match_the_reference(engine, gpu, reference):
    gpu.reset_counts()
    found = engine.answers(competing_requests())
    assert_same(found, reference.answers(competing_requests()))
    assert any(answer.retractions for answer in found)
    assert (engine.info.device, engine.runner.max_in_flight) == ("cuda", 2)
    assert gpu.replays > 3 and gpu.max_events_in_flight == 2


def test_a_stop_an_abort_and_a_failure_with_a_step_in_flight_harm_no_other_request(engine, reference):
    greedy = Sampler(logit_bias=NO_POISON)
    [plain] = reference.answers([(prompt(3, 3), greedy, StopRule(5), {})])
    requests = [
        (prompt(3, 3), greedy, StopRule(5, token_ids=frozenset(plain.tokens[1:2])), {}),
        (prompt(2, 4), Sampler(presence_penalty=1, logit_bias=((POISON, 100.0),)), StopRule(5), {}),
        (prompt(2, 5), greedy, StopRule(5), {"logprobs": LOGPROBS}),
        (prompt(3, 6), greedy, StopRule(2), {"logprobs": LOGPROBS}),  # reuses a batch slot
    ]
    aborted = engine.submit(prompt(2, 7), greedy, StopRule(12))
    serials = [engine.submit(*request[:3], **request[3]) for request in requests]
    for _ in range(3):
        engine.loop.step()
    engine.loop.handle(AbortReq(f"r{aborted}"))
    found = list(map(engine.answer, serials))
    assert_same(found, reference.answers(requests))
    assert [type(answer.finish_info.reason) for answer in (engine.answer(aborted), *found[:2])] == [
        Aborted,
        Stopped,
        Aborted,
    ]


@pytest.mark.parametrize("algorithm", ["NGRAM", pytest.param("STANDALONE", marks=pytest.mark.slow)])
def test_speculation_with_penalties_matches_the_reference(folder, reference, monkeypatch, algorithm):
    # Drafts must not depend on the interpreter's timings, and the model drafts for itself at little cost.
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    monkeypatch.setattr(DraftCostRatio, "record", lambda *_: None)
    monkeypatch.setattr("headrace.features.speculative.launch.DraftCostRatio", lambda _: DraftCostRatio(0.01))
    draft = str(folder) if algorithm == "STANDALONE" else None
    flags = {"speculative_algorithm": algorithm, "speculative_draft_model_path": draft}
    engine = Engine(folder, CudaBackend(device(), deterministic=False, graph_limit=4), **flags)
    # The model emits 5 until the penalty outweighs the bias, so some draft tokens are accepted and then one is
    # rejected.
    sampler = Sampler(frequency_penalty=2, logit_bias=((5, 14.0), *NO_POISON))
    requests = [([5] * 6, sampler, StopRule(8), {"logprobs": LOGPROBS})]
    [found] = engine.answers(requests)
    assert_same([found], reference.answers(requests))
    assert found.finish_info.drafts.accepted > 0
    assert draft or found.finish_info.drafts.proposed > found.finish_info.drafts.accepted


@pytest.mark.slow
def test_a_grammar_holds_beside_a_free_stream(engine, reference):
    requests = [
        (prompt(3, 8), Sampler(0.5, seed=1), StopRule(6), {"grammar": Grammar("regex", "[a-f]{3}")}),
        (prompt(3, 9), Sampler(logit_bias=NO_POISON), StopRule(6), {}),
    ]
    found = engine.answers(requests)
    assert_same(found, reference.answers(requests))
    assert set(bytes(found[0].tokens[:3])) <= set(b"abcdef")


@pytest.mark.slow
def test_without_graphs_or_overlap(folder, reference):
    gpu = device()
    backend = CudaBackend(gpu, deterministic=False, graph_limit=0)
    engine = Engine(folder, backend, warm=True, disable_overlap_schedule=True)
    gpu.reset_counts()
    requests = [
        (tokens[:5], sampler, StopRule(3), {"logprobs": LOGPROBS}) for tokens, sampler, *_ in competing_requests()
    ]
    assert_same(engine.answers(requests), reference.answers(requests))
    assert (gpu.replays, gpu.max_events_in_flight) == (0, 1)


@pytest.mark.slow
def test_deterministic_answers_are_equal_in_a_batch_alone_and_from_the_cache(folder):
    backend = CudaBackend(device(), deterministic=True, graph_limit=4)
    engine = Engine(folder, backend, dtype="bfloat16" if ON_GPU else "float16")
    long = (prompt(19, 10), Sampler(1.0, seed=3, logit_bias=NO_POISON), StopRule(2), {"logprobs": LOGPROBS})
    together = engine.answers([*competing_requests(), long])
    alone = [engine.answers([request])[0] for request in (long, *competing_requests())]
    assert [(a.tokens, a.logprobs) for a in alone] == [(a.tokens, a.logprobs) for a in (together[-1], *together[:-1])]
    assert alone[0].cached == 16
    assert any(answer.retractions for answer in together)
