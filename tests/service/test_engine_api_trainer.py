"""`Engine`'s methods for a trainer. The tests of weight updates and LoRA check the answers that follow them."""

import asyncio

import numpy as np
import pytest

import headrace
from tests.support.adapters import write_adapter

NORM = "model.norm.weight"
REQUEST = {"input_ids": [5, 6], "sampling_params": {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}}


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)


@pytest.fixture(scope="module")
def engine(tiny_model, adapter):
    options = {"skip_tokenizer_init": True, "lora_paths": [f"first={adapter}"], "max_total_tokens": 256}
    with headrace.Engine(model_path=tiny_model, **options) as engine:
        yield engine


def test_updates_return_what_sglangs_do(engine, tiny_model):
    before = engine.get_weights_by_name(NORM, 3)
    success, _ = engine.update_weights_from_tensor({NORM: np.arange(32.0, dtype=np.float32)}, weight_version="1")
    assert success and engine.get_weights_by_name(NORM, 3) == [0, 1, 2]
    success, message = engine.update_weights_from_tensor([("unknown", np.ones(1, np.float32))], None, False)
    assert not success and "unknown" in message and engine.get_model_info()["weight_version"] == "1"
    assert engine.update_weights_from_disk(tiny_model)[::2] == (True, 0)
    assert engine.get_weights_by_name(NORM, 3) == before
    assert engine.update_weight_version("2")[0] and engine.get_server_info()["weight_version"] == "2"
    success, message = engine.update_weights_from_distributed([NORM], [np.dtype("float32")], [(32,)], "absent")
    assert not success and "absent" in message and not engine.destroy_weights_update_group("absent")[0]


def test_tensors_that_cannot_be_sent_fail_their_transaction(engine):
    before = engine.get_weights_by_name(NORM)
    assert engine.begin_weight_update()[0] and engine.update_weights_from_tensor({NORM: np.zeros(32, np.float32)})[0]
    with pytest.raises(headrace.InvalidRequestError, match="must be a tensor"):
        engine.update_weights_from_tensor({"lm_head.weight": None})
    success, message = engine.end_weight_update()
    assert not success and "lm_head.weight" in message and engine.get_weights_by_name(NORM) == before


def test_memory_is_released_and_resumed(engine):
    before = engine.generate(**REQUEST)["output_ids"]
    engine.release_memory_occupation()
    with pytest.raises(headrace.InvalidRequestError, match="released"):
        engine.get_weights_by_name(NORM)
    engine.resume_memory_occupation(["weights"])
    engine.resume_memory_occupation(("kv_cache", "cuda_graph"))
    assert engine.generate(**REQUEST)["output_ids"] == before


def test_adapters_come_and_go(engine, adapter, tmp_path):
    assert engine.load_lora_adapter("second", adapter).loaded_adapters == {"first": adapter, "second": adapter}
    plain, first, second = (engine.generate(**REQUEST, lora_path=name) for name in (None, "first", "second"))
    assert plain["output_ids"] != first["output_ids"] == second["output_ids"]
    assert asyncio.run(engine.async_unload_lora_adapter("second")).success
    assert not engine.unload_lora_adapter("second").success
    assert "adapter_config.json" in asyncio.run(engine.async_load_lora_adapter("second", tmp_path)).error_message


def test_a_bad_adapter_stops_the_launch(tiny_model, tmp_path):
    with pytest.raises(headrace.LaunchError, match="--lora-paths: cannot load 'a'"):
        headrace.Engine(model_path=tiny_model, skip_tokenizer_init=True, lora_paths=[f"a={tmp_path}"])
