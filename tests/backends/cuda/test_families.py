"""Each model family and quantization format, loaded as a server loads it, against the reference."""

from unittest.mock import patch

import numpy as np
import pytest

import headrace
from headrace.backends.cuda import CudaBackend
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.sampling import Sampler, StopRule
from headrace.runner.load import load_model
from headrace.text.tokenizer import dummy_tokenizer
from tests.backends.cuda.rig import ON_GPU, device, one_warmup_batch
from tests.backends.cuda.test_engine import CONFIG, LOGPROBS, Engine, assert_same, prompt
from tests.support.checkpoints import FAMILIES, LONGROPE_PHI, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import POOL_TOKENS, generate
from tests.support.quantized_checkpoints import write_quantized

slow = pytest.mark.slow


def write_family(folder, family, **changes):
    config = TINY_LLAMA | FAMILIES[family] | {"vocab_size": 300} | changes
    config |= {"sliding_window": 3} if config.get("sliding_window") else {}
    return write_checkpoint(folder, config, random_weights(config))


def errors(folder, dtype="float16", **flags):
    """Returns the logprob errors of a prompt in two chunks, the second in a graph, and of the next token."""
    sizes = {"max_total_tokens": POOL_TOKENS, "max_running_requests": 2, "chunked_prefill_size": 32}
    args = ModelArgs(model_path=str(folder), skip_tokenizer_init=True, dtype=dtype, **sizes, **flags)
    logprobs = []
    for backend in CudaBackend(device(), deterministic=False, graph_limit=2), ReferenceBackend():
        with patch("headrace.backends.cuda.backend.warmup_batches", one_warmup_batch):
            scored, generated = generate(load_model(args, backend), [5, 9, 17, 3, 11], 1, chunk=3)
        logprobs.append([each.logprob for each in scored + generated])
    return np.abs(np.subtract(*logprobs))


@pytest.mark.parametrize(
    "family",
    [each if each == "deepseek_v3" else pytest.param(each, marks=slow) for each in FAMILIES if each != "deepseek_v32"],
)
def test_a_family_matches_the_reference(tmp_path, family):
    assert errors(write_family(tmp_path, family)).mean() < 0.01


@pytest.mark.parametrize(
    ("form", "family"),
    [
        ("mxfp4", "gpt_oss"),
        pytest.param("fp8-block", "deepseek_v3", marks=slow),
        pytest.param("fp8-tensor", None, marks=slow),
        pytest.param("awq", "qwen3_moe", marks=slow),
        pytest.param("gptq", None, marks=slow),
    ],
)
def test_a_quantized_checkpoint_matches_the_reference(tmp_path, form, family):
    assert errors(write_quantized(tmp_path, form, family)[0]).mean() < 0.01


@slow
def test_sliding_windows_and_experts_answer_alike_in_a_batch_alone_and_from_the_cache(tmp_path):
    folder = write_family(tmp_path, "gpt_oss", num_attention_heads=2, num_key_value_heads=1)
    dummy_tokenizer(300)._backend.save(str(folder / "tokenizer.json"))
    flags = {"dtype": "bfloat16" if ON_GPU else "float16", "max_total_tokens": 256}
    engine = Engine(folder, CudaBackend(device(), deterministic=True, graph_limit=4), **flags)
    requests = [(prompt(length, length), Sampler(), StopRule(3), {"logprobs": LOGPROBS}) for length in (4, 34)]
    together, alone = engine.answers(requests), [engine.answers([request])[0] for request in requests]
    assert [(each.tokens, each.logprobs) for each in alone] == [(each.tokens, each.logprobs) for each in together]
    assert alone[1].cached == 32
    if not ON_GPU:  # on a GPU this runs in bfloat16, which is too coarse for the reference's tolerance
        assert_same(together, Engine(folder, ReferenceBackend(), **flags).answers(requests))


@slow
@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_an_image_is_read_as_on_a_cpu(tmp_path, monkeypatch, family):
    from tests.support import vision

    getattr(vision, f"write_tiny_{family}")(tmp_path)
    one_tile = {"image": {"do_image_splitting": False}} if family == "smolvlm" else {}

    gpu = device()

    def logprobs():
        flags = {"max_total_tokens": 256, "max_running_requests": 1, "mm_process_config": one_tile, "device": "cpu"}
        with headrace.Engine(model_path=str(tmp_path), dtype="float16", **flags) as engine:
            gpu.reset_counts()
            sampling, mm_item = {"temperature": 0, "max_new_tokens": 2}, vision.noise(18, 12)
            reply = engine.generate("<image>?", sampling, image_data=[mm_item], return_logprob=True)
        return [each[:2] for each in reply["meta_info"]["output_token_logprobs"]]

    expected, backend = logprobs(), CudaBackend(gpu, deterministic=False, graph_limit=1)
    monkeypatch.setattr("headrace.runner.load._cpu_backend", lambda _: backend)
    monkeypatch.setattr("headrace.backends.cuda.backend.warmup_batches", one_warmup_batch)
    np.testing.assert_allclose(logprobs(), expected, rtol=0, atol=0.02)
    assert gpu.replays > 0


@slow
def test_the_quantization_flag_quantizes_on_the_device(tmp_path):
    """The reference rounds in another way, so the two differ by the noise of eight bits."""
    assert 0 < errors(write_quantized(tmp_path, "awq")[1], quantization="int8").mean() < 0.05


def test_an_answer_crosses_longropes_original_length_with_two_steps_in_flight(tmp_path):
    config = CONFIG | LONGROPE_PHI | {"original_max_position_embeddings": 5}
    folder = write_checkpoint(tmp_path, config, random_weights(config))
    dummy_tokenizer(300)._backend.save(str(folder / "tokenizer.json"))
    requests = [(prompt(length, length), Sampler(), StopRule(3), {"logprobs": LOGPROBS}) for length in (4, 6)]
    found = Engine(folder, CudaBackend(device(), deterministic=False, graph_limit=2)).answers(requests)
    assert_same(found, Engine(folder, ReferenceBackend()).answers(requests))
    assert [each.retractions for each in found] == [1, 0]
