"""Weight updates, adapters and draft tokens under graphs that were captured earlier, against the reference."""

import gc
import weakref
from unittest.mock import patch

import numpy as np
import pytest

from headrace.backends.backend import LogitsRequest
from headrace.backends.cuda import CudaBackend, compiled_model
from headrace.backends.ops import HeadShape
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import PENDING_TOKEN, LogitEdits, ScheduledRequest
from headrace.models.weights.parameters import MatrixParameter
from headrace.runner.load import load_model
from tests.backends.cpu.rig import Shape, fixed_logits_model, logprobs, make_batch, prompt, toy_model
from tests.backends.cuda.rig import ColdBackend, device, one_warmup_batch
from tests.support.adapters import Adapted, set_slot, write_adapter
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import run
from tests.support.quantized_checkpoints import write_quantized

SIZES = {"vocab_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
CONFIG = TINY_LLAMA | SIZES | {"attention_bias": True, "torch_dtype": "float16"}
EVERY_TOKEN = LogprobOptions(token_ids=tuple(range(40)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG, random_weights(CONFIG))


@pytest.fixture(autouse=True)
def _short_warm_up():
    with patch("headrace.backends.cuda.backend.warmup_batches", one_warmup_batch):
        yield


def load(folder, backend, enable_lora=True, **flags):
    sizes = {"max_total_tokens": 2048, "max_running_requests": 4, "chunked_prefill_size": 32}
    args = ModelArgs(model_path=str(folder), skip_tokenizer_init=True, enable_lora=enable_lora, **sizes, **flags)
    return load_model(args, backend)


def on_gpu(folder, deterministic=False, **flags):
    return load(folder, CudaBackend(device(), deterministic=deterministic, graph_limit=4), **flags)


def step_logprobs(model, slots, start=0, tokens=(5,)):
    """Returns a row of logprobs for each LoRA slot. A step of up to four tokens replays a graph."""
    sequences = [
        ScheduledRequest(batch_slot, 0, start, list(tokens), ([batch_slot],), Sampler(), EVERY_TOKEN, adapter=slot)
        for batch_slot, slot in enumerate(slots)
    ]
    return np.array([each.asked for [each] in run(model, *sequences).logprobs.values()])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.03)


def test_one_graph_serves_any_mix_of_adapters_as_they_come_and_go(folder, tmp_path):
    ours, reference = models = on_gpu(folder), load(folder, ReferenceBackend())
    for model in models:
        set_slot(model, 1, write_adapter(tmp_path / "a", folder, rank=20))
        set_slot(model, 256, write_adapter(tmp_path / "b", folder, ["v_proj", "down_proj"], seed=1))
    plain = on_gpu(folder, enable_lora=False)
    for step in (0, (5, 6)), (2, (7,)):
        found = step_logprobs(ours, [256, 0, 1], *step)
        assert_close(found, step_logprobs(reference, [256, 0, 1], *step))
        without = step_logprobs(plain, [0, 0, 0], *step)
        np.testing.assert_array_equal(found[1], without[1])
        assert np.abs(found - without).max(axis=1)[[0, 2]].min() > 0.3
    set_slot(ours, 1)
    np.testing.assert_array_equal(step_logprobs(ours, [1, 0, 0]), step_logprobs(plain, [0, 0, 0]))


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_new_weights_reach_a_graph_and_survive_an_offload(folder, tmp_path, deterministic):
    ours, weights = on_gpu(folder, deterministic), random_weights(CONFIG, seed=1)
    fresh = on_gpu(write_checkpoint(tmp_path, CONFIG, weights), deterministic)
    for model in ours, fresh:
        set_slot(model, 1, write_adapter(tmp_path / "a", folder, ["o_proj"]))
    ops, held, before = ours.backend.ops, ours.weights.parameters, step_logprobs(ours, [1])
    changes = [
        ops.prepare_matrix_update(each.matrix, each.part, weights[name])
        if isinstance(each, MatrixParameter)
        else ops.prepare_vector_update(each.vector, each.start, weights[name].astype(np.float32))
        for name, each in held.items()
    ]
    np.testing.assert_array_equal(step_logprobs(ours, [1]), before)
    for change in changes:
        change()
    expected = step_logprobs(fresh, [1])
    np.testing.assert_array_equal(step_logprobs(ours, [1]), expected)
    name = "model.layers.0.self_attn.v_proj.weight"
    np.testing.assert_array_equal(ops.read_rows(held[name].matrix, held[name].part, 3), weights[name][:3])

    ours.drop_compiled_model()
    on_device = weakref.ref(held[name].matrix.values)
    restore = ops.offload(list({each.matrix for each in held.values() if isinstance(each, MatrixParameter)}))
    assert on_device() is None
    set_slot(ours, 2, tmp_path / "a")
    restore()
    ours.restore_compiled_model()
    np.testing.assert_array_equal([*step_logprobs(ours, [1]), *step_logprobs(ours, [2])], [*expected, *expected])


def test_a_dropped_compiled_model_gives_its_pool_back_at_once(monkeypatch):
    backend = ColdBackend(graph_sizes=[1])
    dropped, alive = fixed_logits_model(backend, [1.0]), []
    pool = weakref.ref(dropped.inner._state.layer_kv[0][0])
    gc.collect()
    monkeypatch.setattr(backend._device, "release", lambda: alive.append(pool() is not None))
    del dropped
    assert alive == [False]


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_draft_is_verified_in_a_graph_as_its_tokens_would_be_decoded(deterministic):
    shape, backend = Shape(HeadShape(2, 1, 16), dtype=np.float16, layers=1), ColdBackend(deterministic, [4])
    ours, draft = toy_model(backend, shape), [7, 8, 9]
    logprobs(ours, [(0, 0, prompt(15))], read=[])
    found = logprobs(ours, [(1, 0, [3]), (0, 15, draft)])[1:]
    assert backend._device.replays == 1
    decoded = [logprobs(ours, [(0, at, [token])])[0] for at, token in enumerate(draft, 15)]
    np.testing.assert_allclose(found, decoded, rtol=0, atol=0 if deterministic else 0.02, equal_nan=False)


def test_each_draft_token_has_its_own_history_and_only_the_last_is_pending(monkeypatch):
    monkeypatch.setattr(compiled_model, "LOGITS_BLOCK", 2)
    ours, sampler = fixed_logits_model(ColdBackend(), [1.0, 2.0, 3.0, 4.0]), Sampler(presence_penalty=9)

    def step(*histories):
        logits_requests = [
            LogitsRequest(index, sampler, None, LogitEdits(history)) for index, history in enumerate(histories)
        ]
        return ours.launch(make_batch([(2, 0, [0] * len(histories))], logits_requests))

    steps = [
        step([]),
        step([PENDING_TOKEN], [PENDING_TOKEN, 2], [PENDING_TOKEN, 2, 1]),
        step([3, 2, PENDING_TOKEN]),
        step([3]),  # after a rollback
    ]
    assert [each.wait().tokens for each in steps] == [[3], [2, 1, 0], [1], [2]]


@pytest.mark.slow
def test_deterministic_answers_with_adapters_do_not_depend_on_the_batch(folder, tmp_path):
    model = on_gpu(folder, deterministic=True)
    for slot in 1, 2:
        set_slot(model, slot, write_adapter(tmp_path / "a", folder, rank=9 * slot, seed=slot))
    together = step_logprobs(model, [2, 0, 1, 2], 0, range(7))
    for batch_slot, slot in enumerate([2, 0, 1]):
        step_logprobs(model, [slot], 0, range(6))
        np.testing.assert_array_equal(step_logprobs(model, [slot], 6, [6])[0], together[batch_slot])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_adapters_agree_with_peft(tmp_path, family):
    from tests.features.lora.cases import PROMPT, oracle_with, write_base
    from tests.support.oracle import compare

    base = write_base(tmp_path / "base", family)
    model = on_gpu(base)
    for options in "all-linear", "rslora", "patterns", "regex", "layers":
        oracle = oracle_with(tmp_path / options, base, options)
        set_slot(model, 1, tmp_path / options)
        assert compare(oracle, Adapted(model, 1), PROMPT[:5], 2)[0].max() < 0.05


@pytest.mark.slow
def test_an_adapter_adds_to_quantized_weights(tmp_path):
    packed, plain = write_quantized(tmp_path, "awq")
    models = on_gpu(packed, dtype="float16"), load(packed, ReferenceBackend(), dtype="float16")
    adapter = write_adapter(tmp_path / "a", plain)
    for model in models:
        set_slot(model, 1, adapter)
    found, expected = (step_logprobs(model, [1, 0]) for model in models)
    assert_close(found, expected)
    assert np.abs(found[0] - found[1]).max() > 0.3
