"""Fields of other servers that need a reasoning model, or a tokenizer that adds BOS."""

import json
import shutil

import httpx
import pytest

from headrace.api.http.app import create_app
from headrace.core.messages import ABORTED_ON_REQUEST
from tests.api.dialects import BODIES, exchange
from tests.service.scripted import scripted_service

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
TEMPLATE = "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }}."


@pytest.fixture
def thinker(connect, tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    return lambda: connect(chat_template=str(tmp_path / "template.jinja"), reasoning_parser="qwen3")


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "Hi  ."),
        ({"reasoning_effort": "none"}, "Hi False none."),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "Hi True low."),
        ({"reasoning": {"enabled": False}}, "Hi False ."),
        ({"thinking": {"type": "disabled"}}, "Hi False ."),
        ({"thinking": {"type": "enabled", "effort": "max"}, "reasoning": {"effort": "low"}}, "Hi True max."),
    ],
)
async def test_chat_and_tokenize_give_the_template_the_same_switches(thinker, fields, prompt):
    http, engine = thinker()
    body = BODIES[CHAT] | fields | {"return_prompt_token_ids": True}
    reply, _ = await exchange(http, engine, CHAT, body, [], ABORTED_ON_REQUEST)
    tokens = (await http.post("/v1/tokenize", json=body)).json()["tokens"]
    assert reply.json()["choices"][0]["prompt_token_ids"] == tokens
    assert (await http.post("/detokenize", json={"tokens": tokens})).json()["text"] == prompt


@pytest.mark.parametrize("name", ["thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"])
@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
async def test_a_budget_reaches_the_engine(thinker, path, name):
    http, engine = thinker()
    _, (request,) = await exchange(http, engine, path, BODIES[path] | {name: 5}, [], ABORTED_ON_REQUEST)
    assert request.grammar.thinking.budget == 5


async def test_a_completion_may_leave_out_bos(tiny_model, tmp_path):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "LlamaTokenizer"}))  # it adds BOS
    service, engine = scripted_service(str(config.parent))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://127.0.0.1:30000")
    counts = []
    for add in (True, False):
        body = {"prompt": "Hi", "add_special_tokens": add}
        reply, _ = await exchange(http, engine, "/v1/completions", body, [], ABORTED_ON_REQUEST)
        counts.append(reply.json()["usage"]["prompt_tokens"])
    assert counts == [2, 1]
