"""--quantization and --kv-cache-dtype, from the launch arguments to the logprobs."""

import numpy as np
import pytest

from headrace.backends.cpu import instruction_sets
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.oracle import compare, load_oracle, single_token_errors
from tests.support.plans import generate, load
from tests.support.rounding import match_kernels

# The down projections have 72 inputs, which is not a multiple of 32, so they stay in bfloat16.
CONFIG = TINY_LLAMA | {"vocab_size": 331, "hidden_size": 64, "intermediate_size": 72, "head_dim": 64}
WEIGHTS = random_weights(CONFIG)
PROMPT = np.random.default_rng(0).integers(331, size=100).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("wide"), CONFIG, WEIGHTS)


def logprobs(runner, **options):
    return np.array([each.logprob for each in generate(runner, PROMPT, 1, **options)[0]])


@pytest.mark.parametrize(("quantization", "bits"), [("int8", 8.5), ("int4", 4.5)])
def test_each_matrix_is_stored_as_documented(folder, quantization, bits):
    def saved_bits(name, values):
        if values.ndim == 1 or "down_proj" in name:
            return 0
        return values.size * (16 - (bits if "layers" in name else 8.5))

    plain, small = (load(folder, "cpu", quantization=each)[1].model.weight_bytes for each in (None, quantization))
    assert plain - small == sum(saved_bits(*item) for item in WEIGHTS.items()) / 8


def test_kv_in_int8_is_stored_as_documented(folder):
    plain, small = (load(folder, "cpu", kv_cache_dtype=each)[1].kv_bytes for each in ("auto", "int8"))
    assert small / plain == 8.5 / 16


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_weights_are_rounded_to_the_nearest_step(folder, quantization):
    model, _ = load(folder, "cpu", quantization=quantization)
    for name in ("model.layers.1.self_attn.k_proj.weight", "model.layers.0.mlp.up_proj.weight", "lm_head.weight"):
        parameter, blocks = model.weights.parameters[name], WEIGHTS[name].astype(np.float32).reshape(-1, 32)
        step = np.abs(blocks).max(axis=1, keepdims=True) / 2 ** (parameter.storage.scheme.bits - 1)
        errors = parameter.read_rows(model.ops, len(WEIGHTS[name])).reshape(blocks.shape) - blocks
        assert np.sqrt(np.mean((errors / step) ** 2)) < 0.3, name  # uniform rounding errors give sqrt(1/12) = 0.289


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("flags", [{}, {"kv_cache_dtype": "int8"}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_logprobs_match_an_oracle_with_the_same_weights_and_rounding(folder, flags, instruction_set):
    # With float16 weights, every instruction set keeps activations in float32, which isolates the KV cache's rounding.
    int8_kv = "kv_cache_dtype" in flags
    model, _ = load(folder, instruction_set, **flags, dtype="float16" if int8_kv else "auto")
    oracle = match_kernels(load_oracle(folder), model, instruction_set, int8_kv)
    assert np.median(single_token_errors(oracle, model, range(24))) < 1e-4

    # Over a prompt, flipped roundings accumulate, in proportion to the coarsest format that activations take.
    if "quantization" in flags:
        tolerance = 0.002 if (flags["quantization"], instruction_set) == ("int8", "avx2") else 0.06
    elif int8_kv:
        tolerance = 0.004
    else:
        tolerance = 0.02 if instruction_set == "avx512_bf16" else 0.002
    assert compare(oracle, model, PROMPT, 1, allocation=99)[0].mean() < tolerance


@pytest.mark.parametrize("flags", [{"kv_cache_dtype": "int8"}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_logprobs_do_not_depend_on_the_prefill_chunks(folder, flags):
    runner, _ = load(folder, "cpu", **flags)
    assert logprobs(runner).tolist() == logprobs(runner, chunk=1, allocation=1).tolist()
