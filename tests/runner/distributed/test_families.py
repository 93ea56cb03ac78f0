"""The families that split in ways of their own, and quantised checkpoints, over ranks."""

import numpy as np
import pytest

from headrace.backends.reference import ReferenceBackend
from tests.models.conftest import ODD_SHAPE
from tests.runner.distributed.rig import scores, spread
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.packing import write_packed
from tests.support.plans import load


def difference(first, second):
    return np.abs(scores(first) - scores(second)).mean()


@pytest.mark.parametrize("family", ["gemma3", "phi3", "qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v32"])
def test_the_answer_is_one_ranks_before_and_after_an_update(tmp_path, family):
    config = TINY_LLAMA | ODD_SHAPE | FAMILIES[family] | {"torch_dtype": "float16"}
    old, new = (write_checkpoint(tmp_path / str(seed), config, random_weights(config, seed)) for seed in (0, 1))
    wholes = [load(each, "cpu", threads=1, skip_tokenizer_init=True)[0] for each in (old, new)]
    with spread(old, 2) as ranks:
        assert difference(ranks.model, wholes[0]) < 1e-3
        for name, held in wholes[1].weights.held.items():
            values = held.values if len(held.shape) == 1 else held.read_rows(wholes[1].ops, held.shape[0])
            ranks.model.weights.held[name].replacement(ranks.model.ops, name, values)()
        assert difference(ranks.model, wholes[1]) < 1e-3
        assert ranks.model.fingerprint() == wholes[1].fingerprint()


@pytest.mark.parametrize(("form", "family"), [("fp8-block", "deepseek_v3"), ("mxfp4", "gpt_oss"), ("gptq", None)])
def test_a_quantised_checkpoint(tmp_path, form, family):
    packed, _ = write_packed(tmp_path, form, family)
    with spread(packed, 2, backend=ReferenceBackend) as ranks:
        assert difference(ranks.model, load(packed, skip_tokenizer_init=True)[0]) < 4e-3
        gates = [held for name, held in ranks.shards[0].weights.held.items() if name.endswith("gate_proj.weight")]
        assert all(held.storage.scheme for held in gates)
