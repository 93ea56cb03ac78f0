"""Block diffusion on the CUDA backend: prefill runs eagerly, and denoising steps replay a graph."""

from headrace.backends.cuda import CudaBackend
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.runner.load import load_model
from tests.backends.cuda.rig import device, one_warmup_batch
from tests.support.diffusion import answers, assert_alike, request, write_diffusion

SHAPE = {"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1, "head_dim": 16}
SETTINGS = {"threshold": 0.2, "max_post_edit_steps": 1, "penalty_lambda": 1.0}


def test_the_answer_matches_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.backends.cuda.backend.warmup_batches", one_warmup_batch)
    sizes = {"max_total_tokens": 64, "max_running_requests": 4, "chunked_prefill_size": 16, "dtype": "float32"}
    args = ModelArgs(model_path=str(write_diffusion(tmp_path, "sdar", **SHAPE)), skip_tokenizer_init=True, **sizes)
    found, expected = (
        answers(load_model(args, backend), [request(0, list(range(20, 42)), 6)], "JointThreshold", **SETTINGS)
        for backend in (CudaBackend(device(), deterministic=False, graph_limit=4), ReferenceBackend())
    )
    assert_alike(found, expected, 1e-2)
