"""Tensor parallelism for the families that shard in their own ways, and for quantized checkpoints."""

import numpy as np
import pytest

from headrace.backends.reference import ReferenceBackend
from tests.models.conftest import ODD_SHAPE
from tests.runner.distributed.rig import run_logprobs, tensor_parallel
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import load
from tests.support.quantized_checkpoints import write_quantized


def difference(first, second):
    return np.abs(run_logprobs(first) - run_logprobs(second)).mean()


TWO_RANKS = ["gemma3", "phi3", "qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v32", "granitemoe", "glm4", "glm4_moe"]


# With three ranks, one of OLMo 2's KV heads is on two of them, and must count once in the norm over all heads.
@pytest.mark.parametrize(("family", "size"), [*((family, 2) for family in TWO_RANKS), ("olmo2", 3)])
def test_the_answer_matches_one_rank_before_and_after_an_update(tmp_path, family, size):
    config = TINY_LLAMA | ODD_SHAPE | FAMILIES[family] | {"torch_dtype": "float16"}
    old, new = (write_checkpoint(tmp_path / str(seed), config, random_weights(config, seed)) for seed in (0, 1))
    unsharded = [load(each, "cpu", threads=1, skip_tokenizer_init=True)[0] for each in (old, new)]
    with tensor_parallel(old, size) as ranks:
        assert difference(ranks.model, unsharded[0]) < 1e-3
        for name, parameter in unsharded[1].weights.parameters.items():
            values = (
                parameter.values
                if len(parameter.shape) == 1
                else parameter.read_rows(unsharded[1].ops, parameter.shape[0])
            )
            ranks.model.weights.parameters[name].prepare_update(ranks.model.ops, name, values)()
        assert difference(ranks.model, unsharded[1]) < 1e-3
        assert ranks.model.fingerprint() == unsharded[1].fingerprint()


@pytest.mark.parametrize(
    ("form", "family"),
    [("fp8-block", "deepseek_v3"), ("mxfp4", "gpt_oss"), ("gptq", None), ("modelopt-mixed", "qwen3_moe")],
)
def test_a_quantized_checkpoint(tmp_path, form, family):
    packed, _ = write_quantized(tmp_path, form, family)
    with tensor_parallel(packed, 2, backend=ReferenceBackend) as ranks:
        assert difference(ranks.model, load(packed, skip_tokenizer_init=True)[0]) < 4e-3
        gates = [
            parameter
            for name, parameter in ranks.shards[0].weights.parameters.items()
            if name.endswith("gate_proj.weight")
        ]
        assert all(parameter.storage.scheme for parameter in gates)
