import asyncio

import pytest
from msgspec.structs import replace

from headrace import InvalidRequestError, LaunchError
from headrace.core.messages import AbortReq, ReachedLength
from headrace.core.weight_messages import LoadAdapterReq, UnloadAdapterReq
from headrace.service.protocol.adapter import AdapterName, AdapterSource
from headrace.service.protocol.call import AdapterSelector, Call, Prompt
from tests.service.scripted import LONG_TEXT, scripted_service, settle

pytestmark = pytest.mark.anyio


def source(name, **fields):
    return AdapterSource(lora_name=name, lora_path=f"/adapters/{name}", **fields)


def call(names, text=None, **fields):
    prompts = [Prompt(source=text or [5], sampling={}, **fields) for _ in names]
    return Call(prompts=prompts, batch=True, adapter=AdapterSelector(lora_path=names))


def unload(service, name):
    return asyncio.create_task(service.adapters.unload(AdapterName(lora_name=name)))


async def run_loop():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_no_two_loads_share_a_namespace_and_no_salt_reaches_one(tiny_model):
    service, engine = scripted_service(tiny_model)
    for _ in range(2):
        await service.adapters.load(source("a", lora_id="same"))
        await service.submit(call(["a"]))
        await service.submit(call(["a"], cache_salt="a"))
        service.abort(AbortReq(abort_all=True))
        await unload(service, "a")
    *_, name, identity = engine.submits[0][0].cache_namespace
    await service.submit(call([None], cache_salt=name, extra_key=identity))
    assert [request.adapter for (request,) in engine.submits] == [1, 1, 1, 1, 0]
    assert len({request.cache_namespace for (request,) in engine.submits}) == 5


async def test_an_unload_waits_for_its_own_requests_even_while_they_are_tokenized(tiny_model, slow_tokenizer):
    service, engine = scripted_service(tiny_model, lora_paths=("a=/a", "b=/b"))
    await service.start()
    submitting = asyncio.create_task(service.submit(call(["a", "b", None], LONG_TEXT)))
    await settle(slow_tokenizer[0].is_set)
    unloading = unload(service, "a")
    await run_loop()
    with pytest.raises(InvalidRequestError, match="'a', which is not loaded"):
        await service.submit(call(["a"]))
    assert "being loaded or unloaded" in (await service.adapters.load(source("a"))).error_message
    slow_tokenizer[1].set()
    generation = await submitting
    assert [sample.request.adapter for sample in generation.samples] == [1, 2, 0]
    assert not unloading.done() and len(engine.calls) == 2
    engine.emit(generation.samples[0].rid, [9], ReachedLength(1))
    assert (await unloading).loaded_adapters == {"b": "/b"}
    assert replace(engine.calls[-1], call=0) == UnloadAdapterReq(0, 1)


async def test_a_refused_call_holds_no_adapter(tiny_model):
    service, _ = scripted_service(tiny_model, lora_paths=("a=/a",))
    await service.start()
    for refused in (call(["a"], [10**6]), call(["a", "unknown"])):
        with pytest.raises(InvalidRequestError):
            await service.submit(refused)
    assert (await unload(service, "a")).success


@pytest.mark.parametrize("success", [True, False])
async def test_a_load_or_unload_completes_even_if_its_caller_leaves(tiny_model, success):
    service, engine = scripted_service(tiny_model)
    engine.reply_to = lambda _: None

    async def leave_midway(task, success):
        await run_loop()
        task.cancel()
        await run_loop()
        assert not service.adapters.loaded and len(service.adapters.in_slots) == 1
        engine.answer(engine.calls[-1], success, "")
        await run_loop()

    await leave_midway(asyncio.create_task(service.adapters.load(source("a"))), success)
    assert list(service.adapters.loaded) == ["a"] * success
    if success:
        await leave_midway(unload(service, "a"), True)
    assert not service.adapters.in_slots


async def test_a_load_is_refused_with_its_cause(tiny_model):
    service, engine = scripted_service(tiny_model)
    await service.adapters.load(source("a", lora_id="first"))
    for refused, cause in [
        (source("a"), "already"),
        (source("b", lora_id="first"), "id"),
        (source("scripted"), "base"),
    ]:
        assert cause in (await service.adapters.load(refused)).error_message
    await service.adapters.load(source("b"))
    assert "--max-loaded-loras" in (await service.adapters.load(source("c"))).error_message
    service.adapters.slots = 0
    assert "--enable-lora" in (await service.adapters.load(source("c"))).error_message
    assert [type(call) for call in engine.calls] == [LoadAdapterReq] * 2


@pytest.mark.parametrize(
    ("spelling", "loaded"),
    [
        ("org/adapter", ("org/adapter", "org/adapter")),
        ("a=/runs/lr=3", ("a", "/runs/lr=3")),
        ('{"lora_name": "a", "lora_path": "/x=y", "pinned": true}', ("a", "/x=y")),
    ],
)
async def test_the_spellings_of_lora_paths(tiny_model, spelling, loaded):
    service, engine = scripted_service(tiny_model, lora_paths=(spelling,))
    await service.start()
    assert (*service.adapters.loaded, engine.calls[0].path) == loaded


@pytest.mark.parametrize("spellings", [("a=",), ('{"lora_name": "a"}',), ("{",), ("a=/a", "a=/b"), ("a=/broken",)])
async def test_a_bad_adapter_stops_the_launch(tiny_model, spellings):
    with pytest.raises(LaunchError, match="--lora-paths"):
        service, engine = scripted_service(tiny_model, lora_paths=spellings)
        engine.reply_to = lambda call: (call.path != "/broken", "")
        await service.start()
