import asyncio

import pytest

from headrace.core.messages import Aborted, AbortReq
from tests.service.scripted import settle

pytestmark = pytest.mark.anyio

CONTEXT = 4096
RULES = {"role": "developer", "content": "Be brief."}
TOOLS = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "note"}]}
CHAT = [
    TOOLS,
    RULES,
    {"role": "user", "content": "Find the tide."},
    {"type": "custom_tool_call", "call_id": "a", "name": "note", "input": "Brest"},
    {"type": "custom_tool_call_output", "call_id": "a", "output": "High at nine."},
]
TRIGGER = {"type": "compaction_trigger"}
NEXT = {"role": "user", "content": "And then?"}


async def test_a_summary_replaces_the_conversation_on_any_server(app, launch):
    answer_only = {"text": {"format": {"type": "json_object"}}, "stop": "a", "max_output_tokens": 1}
    (compacted,) = await app.checked("/compact", input=CHAT, store=False, says=["It is nine."], **answer_only)
    (prompt,), (request,) = app.prompts, app.requests
    assert all(text in prompt for text in ("Be brief.", "Find the tide.", "Brest", "High at nine.", "Summarize"))
    assert (request.grammar, request.stop.strings, request.stop.max_new_tokens) == (None, (), CONTEXT // 8)
    assert [item["type"] for item in compacted["output"]] == ["additional_tools", "message", "message", "compaction"]

    later = await launch().prompt(input=[*compacted["output"], NEXT])
    assert all(text in later for text in ("note", "Be brief.", "Find the tide.", "It is nine.", "And then?"))
    assert "Brest" not in later and "High at nine." not in later


@pytest.mark.parametrize("filler", ["word", "漢字😀"])
async def test_an_input_that_overfills_the_context_is_read_whole_in_passes(app, filler):
    def line(number):
        return f"{filler} {filler} {number};"

    count = CONTEXT // len(app.tokenizer.encode(line(100), False)) + 100
    text = " ".join(map(line, range(count)))
    items = [{"role": "user", "content": text}, {"role": "assistant", "content": "Seen."}, NEXT]
    compacted = await app.reply("/compact", input=items, rid="mine", says=["FIRST", "LATER"])
    assert len(app.requests) > 1 and "FIRST" in app.prompts[1]
    assert all(len(request.prompt) + CONTEXT // 8 <= CONTEXT for request in app.requests)
    chunks = [prompt.partition("\n\n---\n")[0].partition("user\n")[2].split("\n\n", 1) for prompt in app.prompts]
    assert f"user: {text}" in "\n\n".join(chunks[0]) + "".join(chunk[1] for chunk in chunks[1:])
    assert compacted["usage"]["input_tokens"] == sum(len(request.prompt) for request in app.requests)
    later = await app.prompt(input=compacted["output"])
    assert "And then?" in later and "LATER" in later and filler not in later


@pytest.mark.parametrize("stream", [False, True])
async def test_a_trigger_gets_one_compaction_item_that_a_later_turn_continues(app, stream):
    *events, last = await app.checked(input=[*CHAT, TRIGGER], stream=stream, says=["It is nine."])
    response = last["response"] if stream else last
    assert (response["status"], [item["type"] for item in response["output"]]) == ("completed", ["compaction"])
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == (response["output"] if stream else [])
    later = await app.prompt(input=[NEXT], previous_response_id=response["id"])
    assert later == await app.prompt(input=[TOOLS, RULES, *response["output"], NEXT]) and "It is nine." in later


def after_first_pass(app, monkeypatch, action):
    """Runs `action` while the compaction has no call in the service."""
    submit = app.service.submit

    async def submit_later(call):
        if len(app.requests) == 1:
            await action()
        return await submit(call)

    monkeypatch.setattr(app.service, "submit", submit_later)


@pytest.mark.parametrize(("rid", "abort"), [(None, AbortReq(abort_all=True)), ("mine", AbortReq(rid="mine"))])
async def test_an_abort_between_two_passes_ends_the_compaction(app, monkeypatch, rid, abort):
    async def send_abort():
        app.service.abort(abort)

    after_first_pass(app, monkeypatch, send_abort)
    await app.refusal("/compact", 409, input="word " * CONTEXT, rid=rid)
    await settle(lambda: not app.engine.live)


async def test_a_drain_waits_for_every_pass(app, monkeypatch):
    drains = []

    async def start_drain():
        drains.append(asyncio.create_task(app.service.drain()))
        await settle(lambda: app.service.refusal)
        assert not drains[0].done()

    after_first_pass(app, monkeypatch, start_drain)
    await app.reply("/compact", input="word " * CONTEXT)
    assert len(app.requests) == 2
    await drains[0]
    await app.refusal("/compact", 503, input=CHAT)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_compaction_ends_with_its_client(app, stream):
    reply = asyncio.create_task(app.http.post("/v1/responses", json={"input": [*CHAT, TRIGGER], "stream": stream}))
    await settle(lambda: app.engine.live)
    reply.cancel()
    await settle(lambda: not app.engine.live and not app.service.budget.used)
    assert len(app.engine.submits) == 1


async def test_a_summary_is_never_longer_than_the_transcript(app):
    compacted = await app.reply("/compact", input=CHAT, says=["The user asked about the sea. " * 9])
    later = await app.prompt(input=compacted["output"])
    assert "High at nine." in later and "the sea" not in later


async def test_reasoning_is_not_part_of_the_summary(launch):
    app = launch(reasoning_parser="deepseek-r1")
    compacted = await app.reply("/compact", input=CHAT, says=["Hm.</think>It is nine."])
    assert app.requests[0].grammar.thinking.budget + CONTEXT // 8 == app.requests[0].stop.max_new_tokens
    later = await app.prompt(input=compacted["output"])
    assert "It is nine." in later and "Hm." not in later


async def test_a_compaction_that_cannot_keep_the_conversation_is_an_error(app):
    assert "no summary" in await app.refusal("/compact", 422, input=CHAT, says=[" "])
    assert "Asked." in await app.refusal("/compact", 409, input=CHAT, reason=Aborted("Asked."))
    assert "4 times the context" in await app.refusal("/compact", input="word " * 5 * CONTEXT)
    assert not app.requests
    assert "`session_params`" in await app.refusal("/compact", input=CHAT, session_params={"id": "a"})
    assert "`input` is empty" in await app.refusal(input=[TRIGGER])
    assert "must be the last" in await app.refusal(input=[TRIGGER, NEXT])
    for content in ("gAAAA", "headrace.1.7aCA", "headrace.1.é", 5):  # the second is a lone surrogate
        assert "damaged" in await app.refusal(input=[{"type": "compaction", "encrypted_content": content}])
