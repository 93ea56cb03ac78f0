import asyncio
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import headrace
from tests.support.server import wait_until

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}
LONG = {"json_model_override_args": {"max_position_embeddings": 131072}, "max_total_tokens": 131072}


@pytest.fixture(scope="module")
def shared_engine(tiny_model):
    with headrace.Engine(model_path=tiny_model, **LONG) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert shared_engine.flush_cache(timeout=120).success, "a request is still live"


def wait_until_busy(engine):
    wait_until(lambda: not engine.flush_cache().success)


def test_one_prompt_gives_a_dict_and_a_batch_a_list(engine):
    one = engine.generate("Hello", GREEDY)
    first, second = engine.generate(("Hello", "Goodbye"), GREEDY, return_logprob=True)
    assert one["output_ids"] == first["output_ids"] != second["output_ids"]
    assert [token for _, token, _ in first["meta_info"]["output_token_logprobs"]] == one["output_ids"]
    assert one["meta_info"]["weight_versions"] == [{"version": "default", "start": 0, "end": 6}]


def test_python_values_are_read_as_json_would_carry_them(engine):
    params = GREEDY | {"logit_bias": {9: np.float32(1000)}, "max_new_tokens": np.int64(2), "stop": ("zz",)}
    assert engine.generate(input_ids=np.array([5, 6]), sampling_params=params)["output_ids"] == [9, 9]
    replies = engine.generate(input_ids=[(5, 6), np.array([7])], sampling_params=params)
    assert [reply["output_ids"] for reply in replies] == [[9, 9], [9, 9]]


def test_bad_input_raises_at_the_call(engine):
    with pytest.raises(ValueError, match="temperature"):
        engine.generate("a", {"temperature": float("nan")}, stream=True)
    with pytest.raises(headrace.InvalidRequestError, match="lora_path"):
        engine.generate("a", lora_path="adapter")
    with pytest.raises(headrace.InvalidRequestError, match="input_ids"):
        engine.generate(input_ids=[object()])
    with pytest.raises(TypeError, match="temperature"):
        engine.generate("a", temperature=0)


def test_any_event_loop_may_call_both_ways(engine):
    expected = engine.generate("Hello", GREEDY)["text"]

    async def ask():
        streamed = [frame["text"] async for frame in await engine.async_generate("Hello", GREEDY, stream=True)]
        whole = await engine.async_generate("Hello", GREEDY)
        blocking = [*engine.generate("Hello", GREEDY, stream=True)]
        return {streamed[-1], whole["text"], blocking[-1]["text"]}

    assert asyncio.run(ask()) == asyncio.run(ask()) == {expected}


def test_closing_or_dropping_a_stream_aborts_it(engine):
    stream = engine.generate("a", ENDLESS, stream=True)
    assert next(stream)["output_ids"]
    stream.close()
    assert list(stream) == []
    for _ in engine.generate("a", ENDLESS, stream=True):
        break
    engine.generate("a", ENDLESS, stream=True)


def test_cancelling_a_call_aborts_it(engine):
    async def cancel():
        task = asyncio.create_task(engine.async_generate("a", ENDLESS))
        await asyncio.to_thread(wait_until_busy, engine)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel())


def test_abort_ends_a_call_on_another_thread(engine):
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(engine.generate, "a", ENDLESS, rid="mine")
        wait_until_busy(engine)
        engine.abort("mine")
    assert pending.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_paused_engine_holds_new_requests(engine):
    engine.pause_generation("in_place")
    stream = engine.generate("a", GREEDY, stream=True, priority=3)
    assert engine.flush_cache().success
    engine.continue_generation()
    assert len([*stream][-1]["output_ids"]) == 6
    with pytest.raises(headrace.InvalidRequestError, match="mode"):
        engine.pause_generation("nap")


def test_info_is_that_of_the_routes(engine, tiny_model):
    assert engine.get_model_info()["model_path"] == tiny_model
    assert engine.get_server_info()["max_total_num_tokens"] == 131072


def test_shutdown_answers_live_calls_and_refuses_later_ones(tiny_model):
    with ThreadPoolExecutor() as pool, headrace.Engine(model_path=tiny_model, **LONG) as engine:
        pending = pool.submit(engine.generate, "a", ENDLESS)
        wait_until_busy(engine)
        engine.shutdown()
        for attempt in (pending.result, lambda: engine.generate("a")):
            with pytest.raises(headrace.RequestError, match="shut") as error:
                attempt()
            assert error.value.status == 503


def test_a_failed_launch_names_its_cause(tmp_path):
    with pytest.raises(headrace.LaunchError, match=r"config\.json"):
        headrace.Engine(model_path=tmp_path)


def test_the_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert headrace.__version__ == project["version"]
