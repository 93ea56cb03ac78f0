"""The flags that make weights and KV smaller, from the launch arguments to the logprobs."""

import numpy as np
import pytest

from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import generate, load

# The rows of the down projections are no multiple of 32 long.
CONFIG = TINY_LLAMA | {"vocab_size": 331, "hidden_size": 64, "intermediate_size": 72, "head_dim": 64}
WEIGHTS = random_weights(CONFIG)
PROMPT = np.random.default_rng(0).integers(331, size=100).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("wide"), CONFIG, WEIGHTS)


def logprobs(runner, **options):
    return np.array([score.logprob for score in generate(runner, PROMPT, 1, **options)[0]])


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


@pytest.mark.parametrize(
    ("flags", "most"),
    [({"kv_cache_dtype": "int8"}, 0.06), ({"quantization": "int8"}, 0.14), ({"quantization": "int4"}, 1.0)],
)
def test_logprobs_move_a_little_and_do_not_depend_on_the_chunks(folder, flags, most):
    runner, _ = load(folder, "cpu", **flags)
    found = logprobs(runner)
    assert 0 < np.abs(found - logprobs(load(folder, "cpu")[0])).mean() < most
    assert found.tolist() == logprobs(runner, chunk=1, allocation=1).tolist()
