"""Two ranks in the interpreter, joined by Gloo. Run as a program, this is rank 1: the interpreter has one thread."""

import subprocess
import sys
import threading

import msgspec
import numpy as np
import pytest

import tests.backends.cuda.conftest  # noqa: F401
from headrace.backends.cuda import CudaBackend
from headrace.backends.cuda import backend as backend_module
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN, MultiModalItem
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import PENDING_TOKEN, ScheduledRequest, StepPlan
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.follower import follow
from headrace.runner.distributed.leader import load_on_ranks
from headrace.runner.distributed.rendezvous import rendezvous_address
from headrace.runner.load import NO_FOOTPRINT, load_model
from tests.backends.cuda.rig import ON_GPU, device, one_warmup_batch
from tests.runner.distributed.rig import CONFIG, PROMPT, node_args
from tests.support.adapters import set_slot, write_adapter
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.image_families import write_family
from tests.support.vision import noise

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="NCCL needs a GPU for each rank")]

SMALL = CONFIG | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 64}
FLAGS = {"max_total_tokens": 80, "max_running_requests": 2, "chunked_prefill_size": 16, "enable_lora": True}


def backend():
    return CudaBackend(device(), deterministic=True, graph_limit=2)


def logprobs(model, allocation, chunk=12, adapter=0):
    """Returns the logprobs of two generated tokens. With overlap, the second step starts on a pending token."""

    def launch(start, tokens, samples):
        sampler = Sampler() if samples else None
        scheduled_req = ScheduledRequest(
            0, allocation, start, tokens, ([1],), sampler, LogprobOptions(), adapter=adapter
        )
        return model.launch(StepPlan([scheduled_req], ""))

    *_, first = [launch(start, PROMPT[start : start + chunk], start + chunk == 12) for start in range(0, 12, chunk)]
    second = launch(12, [PENDING_TOKEN] if model.max_in_flight > 1 else first.result().tokens[0], True)
    return [step.result().logprobs[0][0].logprob for step in (first, second)]


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(backend_module, "warmup_batches", one_warmup_batch)
    folder = write_checkpoint(tmp_path / "model", SMALL, random_weights(SMALL))
    args, adapter = node_args(folder, 2, **FLAGS), write_adapter(tmp_path / "adapter", folder)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.backends.cuda.test_tensor_parallel", msgspec.json.encode(args)]
    ) as other:
        try:
            model, oracle = load_on_ranks(print, args, backend(), NO_FOOTPRINT), load_model(args, ReferenceBackend())
            for each in model, oracle:
                set_slot(each, 1, adapter)
            plain = logprobs(model, 0)
            np.testing.assert_allclose(plain, logprobs(oracle, 0), atol=0.02)
            np.testing.assert_allclose(logprobs(model, 1, adapter=1), logprobs(oracle, 1, adapter=1), atol=0.02)
            assert model.fingerprint() == oracle.fingerprint()

            model.drop_compiled_model()
            model.offload_weights()()
            model.restore_compiled_model()
            assert logprobs(model, 2, chunk=6) == plain
            pages = model.pools[0].read([1], 13)
            model.pools[0].write([2], pages)
            assert np.array_equal(model.pools[0].read([2], 13), pages)

            name = "model.layers.0.self_attn.o_proj.weight"
            for each in model, oracle:
                each.ops.prepare_matrix_update(
                    each.weights.parameters[name].matrix, 0, random_weights(SMALL, 1)[name]
                )()
            np.testing.assert_allclose(logprobs(model, 3), logprobs(oracle, 3), atol=0.02)
            assert logprobs(model, 4) != plain
        finally:
            other.kill()


def test_two_ranks_with_an_image(tmp_path, monkeypatch):
    """The first step is small enough for a graph, but has an image's embeddings, which only rank 0 holds."""
    monkeypatch.setattr(backend_module, "warmup_batches", one_warmup_batch)
    flags = FLAGS | {"enable_lora": False, "context_length": 64, "dtype": "float16"}  # the interpreter has no bfloat16
    args = node_args(write_family(tmp_path, "qwen3_vl"), 2, **flags)
    mm_item = MultiModalItem(FIRST_PSEUDO_TOKEN, 1, 4, 12, 12, noise(12, 12).tobytes())

    def next_logprob(model):
        while not model.has_encoded([mm_item], 0):
            model.launch(StepPlan([], "", encoder_inputs=[mm_item])).result()
        for start, tokens, sampler in (0, [5, mm_item.token], None), (2, [*[mm_item.token] * 3, 6], Sampler()):
            scheduled_req = ScheduledRequest(0, 0, start, tokens, ([1],), sampler, LogprobOptions(), mm_items=[mm_item])
            result = model.launch(StepPlan([scheduled_req], "")).result()
        return result.logprobs[0][0].logprob

    with subprocess.Popen(
        [sys.executable, "-m", "tests.backends.cuda.test_tensor_parallel", msgspec.json.encode(args)]
    ) as other:
        try:
            found = next_logprob(load_on_ranks(print, args, backend(), NO_FOOTPRINT))
        finally:
            other.kill()
    assert found == pytest.approx(next_logprob(load_model(args, ReferenceBackend())), abs=0.03)


if __name__ == "__main__":
    backend_module.warmup_batches = one_warmup_batch
    rank_args, ended = (
        msgspec.structs.replace(msgspec.json.decode(sys.argv[1], type=ModelArgs), node_rank=1),
        threading.Event(),
    )
    follow(rank_args, 1, rendezvous_address(rank_args), FailureMonitor(1, lambda _: ended.set()), backend())
    ended.wait()
