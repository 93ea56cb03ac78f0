"""Which precision a GPU's activations and KV get. The interpreter has no bfloat16, so nothing is run."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from headrace.backends.cuda import CudaBackend
from headrace.config.model_args import ModelArgs
from headrace.runner.load import load_model
from tests.backends.cuda.rig import device
from tests.models.gguf.samples import FOLDER
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint


def precisions(path, **flags):
    """Returns the dtypes of the activations and of the KV pool."""
    backend = CudaBackend(device(), deterministic=False, graph_limit=0)
    sizes = {"max_total_tokens": 256, "max_running_requests": 1, "chunked_prefill_size": 16}
    with patch("headrace.backends.cuda.backend._run_trial"):
        model = load_model(ModelArgs(model_path=str(path), skip_tokenizer_init=True, **sizes, **flags), backend)
    return backend.ops.dtype, model.pools[0].layout.dtype


def saved_as(folder, family, dtype):
    config = TINY_LLAMA | FAMILIES[family] | {"vocab_size": 300}
    return write_checkpoint(folder, config, {name: each.astype(dtype) for name, each in random_weights(config).items()})


@pytest.mark.parametrize("saved", [np.float32, np.float16])
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gpt_oss", "deepseek_v3", "glm4", "glm4_moe"])
def test_a_family_that_overflows_float16_gets_bfloat16(tmp_path, family, saved):
    assert precisions(saved_as(tmp_path, family, saved)) == (torch.bfloat16, "bfloat16")


def test_quantizing_at_load_keeps_that_choice(tmp_path):
    assert precisions(saved_as(tmp_path, "gemma3", np.float32), quantization="int8") == (torch.bfloat16, "bfloat16")


@pytest.mark.parametrize(("family", "dtype"), [("mistral", "auto"), ("gemma3", "float16")])
def test_float16_is_for_other_families_and_for_those_who_ask(tmp_path, family, dtype):
    assert precisions(saved_as(tmp_path, family, np.float32), dtype=dtype) == (torch.float16, "float16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_quantized_gguf_file_obeys_dtype(dtype):
    assert precisions(FOLDER / "qwen3.gguf", dtype=dtype)[0] == getattr(torch, dtype)
