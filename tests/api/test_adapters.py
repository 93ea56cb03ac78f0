import pytest

from headrace.core.messages import ReachedLength
from tests.api.dialects import BODIES, exchange

pytestmark = pytest.mark.anyio

BASE = "org/base:8b"
WITH_MODEL = [path for path in BODIES if path != "/generate"]


@pytest.fixture
async def served(connect):
    http, engine = connect(served_model_name=BASE)
    for name in ("a", "b:2"):
        assert (await http.post("/load_lora_adapter", json={"lora_name": name, "lora_path": f"/{name}"})).is_success
    return http, engine


async def slots(served, path, **fields):
    """Returns the adapter slot of each request that reached the engine, or the error text if it was rejected."""
    reply, requests = await exchange(*served, path, BODIES[path] | fields, [9], ReachedLength(1))
    return [request.adapter for request in requests] if reply.is_success else reply.text


@pytest.mark.parametrize("path", BODIES)
async def test_lora_path_names_an_adapter_in_every_dialect(served, path):
    assert [await slots(served, path, lora_path=name) for name in (None, "a", "b:2")] == [[0], [1], [2]]
    assert "`lora_path` names the LoRA adapter 'c'" in await slots(served, path, lora_path="c", stream=True)


@pytest.mark.parametrize("path", WITH_MODEL)
async def test_model_names_an_adapter_and_beats_lora_path(served, path):
    for model, slot in {BASE: 0, "other": 0, f"{BASE}:a": 1, "other:a": 1, "a": 1, f"{BASE}:b:2": 2, "b:2": 2}.items():
        assert await slots(served, path, model=model) == [slot], model
    assert await slots(served, path, model="other:a", lora_path="b:2") == [1]
    await served[0].post("/unload_lora_adapter", json={"lora_name": "a"})
    for model in ("a", "other:a", f"{BASE}:c"):
        assert "`model` names the LoRA adapter" in await slots(served, path, model=model)


async def test_anthropic_model_names_may_hold_a_colon(served):
    assert await slots(served, "/v1/messages", model="anthropic.claude-v2:1") == [0]


async def test_a_batch_takes_an_adapter_for_each_prompt(served):
    batch = {"text": ["x", "y", "z"], "sampling_params": {"n": 2}}
    assert await slots(served, "/generate", lora_path=["b:2", None, "a"], **batch) == [2, 2, 0, 0, 1, 1]
    assert "2 items for 3 prompts" in await slots(served, "/generate", lora_path=["a", "a"], **batch)


async def test_each_turn_of_a_session_has_its_own_adapter(served):
    session = {"id": (await served[0].post("/open_session", json={"streaming": True})).json()}
    assert [await slots(served, "/generate", session_params=session, lora_path=name) for name in ("a", None)] == [
        [1],
        [0],
    ]


async def test_models_and_loads_follow_the_adapters(served):
    http, _ = served
    cards = (await http.get("/v1/models")).json()["data"]
    expected = [(BASE, "scripted", None), ("a", "/a", BASE), ("b:2", "/b:2", BASE)]
    assert [(card["id"], card["root"], card["parent"]) for card in cards] == expected
    for name in ("a", f"{BASE}:a"):
        assert (await http.get(f"/v1/models/{name}")).json() == cards[1]
    unloaded, again = [await http.post("/unload_lora_adapter", json={"lora_name": "a"}) for _ in range(2)]
    assert unloaded.json() == {"success": True, "error_message": "", "loaded_adapters": {"b:2": "/b:2"}}
    assert again.status_code == 400 and not again.json()["success"] and "not loaded" in again.json()["error_message"]
    assert (await http.get("/v1/models/a")).status_code == 404
    (load,) = (await http.get("/v1/loads?include=lora")).json()["loads"]
    assert load["lora"] == {"slots_used": 1, "slots_total": 2, "utilization": 0.5}
