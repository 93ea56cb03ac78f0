import json
import math

import pytest

from headrace import Engine
from headrace.core.errors import LaunchError
from headrace.models.config import read_config
from headrace.models.loading.dummy import DummyTensors
from tests.support.checkpoints import TINY_LLAMA, random_weights
from tests.support.plans import generate, load

CONFIG = TINY_LLAMA | {"vocab_size": 301, "attention_bias": True}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.mark.parametrize("tied", [False, True])
def test_the_parameter_count_is_that_of_a_real_checkpoint(folder, tied):
    overrides = {"tie_word_embeddings": tied}
    tensors = DummyTensors(read_config(folder, overrides).architecture, "auto")
    assert tensors.count_values() == sum(weight.size for weight in random_weights(CONFIG | overrides).values())


@pytest.mark.parametrize(("dtype", "stored"), [("auto", "bfloat16"), ("half", "float16"), ("float32", "float32")])
def test_every_backend_gets_the_same_varied_weights(folder, dtype, stored):
    runners = [load(folder, backend, load_format="dummy", dtype=dtype) for backend in ("reference", "cpu")]
    expected, found = ([each.logprob for each in generate(runner, [5, 6, 7, 8], 1)[0]] for runner, _ in runners)
    assert found == pytest.approx(expected, abs=1e-2)
    assert len(set(found)) == 3 and all(map(math.isfinite, found))
    assert runners[1][1].model.dtype == stored


def test_a_config_alone_is_served(folder):
    sampling = {"max_new_tokens": 2, "temperature": 0, "logit_bias": {"300": 100}}
    with Engine(model_path=folder, load_format="dummy") as engine:
        assert engine.generate(input_ids=[5, 6], sampling_params=sampling)["text"] == " 300 300"
        assert engine.generate("né", sampling)["meta_info"]["prompt_tokens"] == 3
    with pytest.raises(LaunchError, match=r"no tokenizer\.json"):
        Engine(model_path=folder, load_format="dummy", tokenizer_path=folder)
