import re

import pytest

pytestmark = pytest.mark.anyio

CONTEXT = 4096
FILLER = "word " * 100
RULES = {"role": "developer", "content": "Be brief."}
AUTO = {"truncation": "auto"}


def chat(turns):
    return [{"role": ("user", "assistant")[turn % 2], "content": f"#{turn} {FILLER}"} for turn in range(turns)]


def numbers(prompt):
    return list(map(int, re.findall(r"#(\d+)", prompt)))


async def test_a_conversation_that_fits_is_whole(app):
    assert await app.prompt(input=chat(21), **AUTO) == await app.prompt(input=chat(21))


@pytest.mark.parametrize("turns", [41, 1201])  # The longer one has more characters than a prompt may.
async def test_the_oldest_messages_make_room_for_the_answer(app, turns):
    fields = {"input": [RULES, *chat(turns)], "instructions": "Be kind."}
    assert "maximum context length" in await app.refusal(**fields)
    (response,) = await app.checked(**fields, **AUTO)
    (prompt,), used = app.prompts, response["usage"]["input_tokens"]
    kept = numbers(prompt)
    assert kept == list(range(kept[0], turns)) and "Be kind.\nBe brief." in prompt
    assert CONTEXT * 5 / 8 < used <= CONTEXT * 7 / 8 and response["truncation"] == "auto"
    assert (await app.reply("/input_tokens", **fields, **AUTO))["input_tokens"] == used


async def test_a_short_answer_needs_less_room(app):
    assert numbers(await app.prompt(input=chat(35), **AUTO))[0] > 0
    assert numbers(await app.prompt(input=chat(35), max_output_tokens=9, **AUTO))[0] == 0


async def test_later_turns_reuse_a_cut_and_so_its_cached_prefix(app):
    firsts = [numbers(await app.prompt(input=chat(turns), **AUTO))[0] for turns in range(41, 53, 2)]
    assert firsts == sorted(firsts) and len(set(firsts)) <= 4


async def test_an_agent_keeps_its_task_and_each_result_its_call(app):
    items = [{"role": "user", "content": "Find the tide."}]
    for number in range(60):
        call_id = {"call_id": str(number)}
        items.append({"type": "custom_tool_call", "name": "note", "input": f"#{number}", **call_id})
        items.append({"type": "custom_tool_call_output", "output": f"#{number} {FILLER}", **call_id})
    prompt = await app.prompt(input=items, **AUTO)
    kept = numbers(prompt)
    assert "Find the tide." in prompt and kept[0] > 0 and kept == sorted(2 * list(range(kept[0], 60)))


async def test_a_message_is_never_cut(app):
    assert "maximum context length" in await app.refusal(
        input=[*chat(2), {"role": "user", "content": FILLER * 50}], **AUTO
    )
