"""Finds the form in which a chat template expects its inputs, and converts them to it.

Most templates read OpenAI's messages as transformers passes them. Some need a variation, such as the arguments of a
call as JSON text. A variation is used only if a probe shows that the template fails without it, or drops something.
"""

import json
import re
import time
from collections.abc import Callable
from enum import Flag, auto
from typing import Any, Final

from headrace.text.chat.image_parts import as_parts
from headrace.text.chat.message import IMAGE_MARK, Message, normalize_messages


class Convention(Flag):
    CONTENT_AS_PARTS = auto()  # Content is a list of parts even if it has no image, as for some processors.
    TOOLS_ALWAYS_A_LIST = auto()  # Without tools, `tools` is an empty list and not None.
    FUNCTIONS_VARIABLE = auto()  # The tools are JSON text in `functions`, beside a `datetime`, as for FireFunction.
    ARGUMENTS_AS_TEXT = auto()  # A call's arguments are JSON text, which the template concatenates.
    REASONING_REQUIRED = auto()  # Every assistant message has `reasoning_content`, even if it is empty.
    REASONING_KEY = auto()  # Reasoning is read from `reasoning`, as in Solar's template.
    TOOL_PLAN_KEY = auto()  # Reasoning is read from `tool_plan`, as in Cohere's templates.
    REASONING_AS_PART = auto()  # Reasoning is a content part of type `thinking`, as in Mistral's templates.
    REASONING_AS_BLOCK = auto()  # Reasoning and text are `content.blocks`, as in Apertus's template.


Tools = list[dict[str, Any]]

PROBE_TOOLS: Final[Tools] = [
    {
        "type": "function",
        "function": {
            "name": "probe_name",
            "description": "probe_description",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
PROBE_CALL: Final = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "probe_name", "arguments": {"key": "probe_argument"}},
}
PROBE_QUESTION: Final[Message] = {"role": "user", "content": "probe_question"}
PROBE_ANSWER: Final[Message] = {"role": "assistant", "content": "probe_answer"}
PROBE_CALLING: Final[Message] = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
PROBE_RESULT: Final[Message] = {"role": "tool", "tool_call_id": "123456789", "content": "probe_result"}
REASONING_ON: Final = {"enable_thinking": True, "thinking": True}

_REASONING: Final = {"reasoning_content": "probe_reasoning"}
# A template that prints an input that it does not understand still shows the text in it. This is what then follows
# the text of a part, and the value of an argument, whose object is printed as Python's or as a quoted string.
_MISPRINTED: Final = ("['\"]", """('}|"}')""")
# Each row has a text, conversations of which at least one should show it, and the conventions to try if none does.
_PROBES: Final[list[tuple[str, list[list[Message]], Convention]]] = [
    (
        "probe_question",
        [[PROBE_QUESTION]],
        Convention.CONTENT_AS_PARTS | Convention.TOOLS_ALWAYS_A_LIST | Convention.FUNCTIONS_VARIABLE,
    ),
    ("probe_answer", [[PROBE_QUESTION, PROBE_ANSWER, PROBE_QUESTION]], Convention.REASONING_REQUIRED),
    ("probe_argument", [[PROBE_QUESTION, PROBE_CALLING, PROBE_RESULT]], Convention.ARGUMENTS_AS_TEXT),
    (
        "probe_reasoning",
        [[PROBE_QUESTION, PROBE_ANSWER | _REASONING], [PROBE_QUESTION, PROBE_CALLING | _REASONING, PROBE_RESULT]],
        Convention.REASONING_KEY
        | Convention.TOOL_PLAN_KEY
        | Convention.REASONING_AS_PART
        | Convention.REASONING_AS_BLOCK,
    ),
]


def find_conventions(render: Callable[[dict[str, Any]], str]) -> Convention:
    """Probes a template. `render` takes the template's variables, and returns "" if the template fails."""

    def shows(text: str, messages: list[Message], conventions: Convention) -> bool:
        tools = PROBE_TOOLS if messages[-1] is PROBE_RESULT else None
        variables = template_variables(normalize_messages(messages), tools, conventions)
        prompt = render(variables | REASONING_ON | {"add_generation_prompt": False})
        return text in prompt and not re.search(text + _MISPRINTED[text == "probe_argument"], prompt)

    found = Convention(0)
    for text, conversations, alternatives in _PROBES:
        candidates = (found, *(found | each for each in alternatives))
        found = next((each for each in candidates if any(shows(text, one, each) for one in conversations)), found)
    return found


def template_variables(normalized: list[Message], tools: Tools | None, conventions: Convention) -> dict[str, Any]:
    """Returns the variables that hold a conversation, for a template with these conventions."""
    # A template that reads blocks refuses a conversation that has both blocks and plain text.
    if not any(message.get("reasoning_content") for message in normalized):
        conventions &= ~Convention.REASONING_AS_BLOCK
    variables: dict[str, Any] = {
        "messages": [_convert(message, conventions) for message in normalized],
        "tools": tools or ([] if Convention.TOOLS_ALWAYS_A_LIST in conventions else None),
    }
    if Convention.FUNCTIONS_VARIABLE in conventions:
        functions = json.dumps([tool.get("function", tool) for tool in tools or ()], indent=4, ensure_ascii=False)
        variables |= {"functions": functions, "datetime": time.strftime("%Y-%m-%d")}
    return variables


def _convert(message: Message, conventions: Convention) -> Message:
    text = message["content"]
    if Convention.CONTENT_AS_PARTS in conventions or IMAGE_MARK in text:
        message = message | {"content": as_parts(text)}
    if not conventions or message["role"] != "assistant":
        return message
    if Convention.ARGUMENTS_AS_TEXT in conventions and "tool_calls" in message:
        message = message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}
    reasoning = message.get("reasoning_content")
    if Convention.REASONING_AS_BLOCK in conventions:
        blocks = ({"type": "thoughts", "text": reasoning}, {"type": "response", "text": text})
        return message | {"content": {"blocks": [block for block in blocks if block["text"]]}}
    if not reasoning:
        return {"reasoning_content": ""} | message if Convention.REASONING_REQUIRED in conventions else message
    if Convention.REASONING_AS_PART in conventions:
        return message | {"content": [{"type": "thinking", "thinking": reasoning}, *as_parts(text)]}
    if Convention.REASONING_KEY in conventions:
        return {"reasoning": reasoning} | message
    return {"tool_plan": reasoning} | message if Convention.TOOL_PLAN_KEY in conventions else message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
