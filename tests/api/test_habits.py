"""Values that clients of other servers send out of habit, and the model list that their SDKs read."""

import anthropic
import openai
import pytest

from headrace.core.messages import ReachedLength
from tests.api.dialects import BODIES, exchange

pytestmark = pytest.mark.anyio

CHATS = {"/v1/chat/completions": "max_tokens", "/v1/responses": "max_output_tokens", "/v1/messages": "max_tokens"}
CONTEXT = 4096


async def sent(served, path, **fields):
    reply, requests = await exchange(*served, path, BODIES[path] | fields, [9], ReachedLength(1))
    assert reply.is_success, reply.text
    return reply.json(), requests[0]


@pytest.mark.parametrize("path", CHATS)
async def test_a_length_past_the_context_fills_it_and_keeps_the_prompt(connect, path):
    served = connect()
    _, short = await sent(served, path, **{CHATS[path]: 1})
    for length in (32_000, -1):
        reply, request = await sent(served, path, **{CHATS[path]: length})
        assert (request.prompt, request.stop.max_new_tokens) == (short.prompt, CONTEXT - len(short.prompt))
        assert path != "/v1/messages" or reply["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize("path", CHATS)
async def test_a_prompt_past_the_context_is_refused(connect, path):
    messages = [{"role": "user", "content": " word" * CONTEXT}]
    body = BODIES[path] | {"input" if "responses" in path else "messages": messages, CHATS[path]: 32_000}
    reply = await connect()[0].post(path, json=body)
    assert reply.status_code == 400 and f"maximum context length is {CONTEXT} tokens" in reply.text


@pytest.mark.parametrize("path", [*CHATS, "/v1/completions"])
async def test_zero_turns_top_k_off_and_makes_top_p_greedy(connect, path):
    served = connect(preferred_sampling_params={"top_k": 5})
    samplers = [(await sent(served, path, **{name: 0}))[1].sampler for name in ("top_k", "top_p")]
    assert [(each.temperature, each.top_k) for each in samplers] == [(1, 0), (0, 0)]


@pytest.mark.parametrize("path", [*CHATS, "/v1/completions"])
async def test_a_model_tag_is_served_whatever_adapters_are_loaded(connect, path):
    http, _ = served = connect(served_model_name="base")
    models = ["qwen3:8b", "base:latest", "qwen3:0.6b-q8_0", "gemma3n:e4b", "mixtral:8x7b", "org/m-GGUF:UD-Q4_K_XL"]
    for adapter in ("sql", "14b"):
        assert [(await sent(served, path, model=model))[1].adapter for model in models] == [0] * len(models)
        await http.post("/load_lora_adapter", json={"lora_name": adapter, "lora_path": "/a"})
    assert (await sent(served, path, model="qwen3:14b"))[1].adapter == 2


@pytest.mark.parametrize("model", ["base:sql", "org/base:sql", "org/base:v2", "org/base:2025-01", "qwen3:8b:sql"])
async def test_a_server_that_has_loaded_no_adapter_yet_does_not_answer_for_one(connect, model):
    path = "/v1/chat/completions"
    body = BODIES[path] | {"model": model}
    reply, _ = await exchange(*connect(served_model_name="base"), path, body, [9], ReachedLength(1))
    assert reply.status_code == 400 and "LoRA adapter" in reply.text


async def test_the_model_list_has_every_field_that_either_sdk_requires(connect):
    http, _ = connect(served_model_name="org/base")
    await http.post("/load_lora_adapter", json={"lora_name": "a", "lora_path": "/a"})
    listing = (await http.get("/v1/models")).json()
    assert (listing["has_more"], listing["first_id"], listing["last_id"]) == (False, "org/base", "a")
    for card in listing["data"]:
        assert (await http.get(f"/v1/models/{card['id'].replace('/', '%2F')}")).json() == card
        ours, theirs = openai.types.Model.model_validate(card), anthropic.types.ModelInfo.model_validate(card)
        assert (theirs.display_name, theirs.created_at.timestamp()) == (ours.id, ours.created)
        assert theirs.max_input_tokens == CONTEXT
    assert "models" not in listing
    assert (await http.get("/v1/models?client_version=0.150.0")).json() == listing | {"models": []}
