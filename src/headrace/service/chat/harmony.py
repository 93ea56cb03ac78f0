"""Chat in harmony, gpt-oss's format: fixes for its template, and grammars that allow for its message headers.

In harmony, the model's output is a series of messages, and each message's header names a channel. The `analysis`
channel holds reasoning, `commentary` holds tool calls and any text before them, and `final` holds the answer.
"""

import json
from itertools import product
from typing import Any, Final

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.constraint import Grammar, Thinking
from headrace.core.errors import Field, InvalidRequestError, LaunchError
from headrace.service.chat.tools import tool_grammar
from headrace.service.protocol.call import Conversation, ToolUse
from headrace.text.chat.message import Message
from headrace.text.chat.parsers.harmony import (
    ANALYSIS,
    ASSISTANT,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    FINAL,
    MESSAGE,
    PARSER,
    is_harmony,
)
from headrace.text.chat.tool_turns import one_call_each
from headrace.text.grammar.tools import Function

# gpt-oss knows only low, medium and high.
_EFFORTS: Final = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# Every way in which the model can spell the header of its final message.
_FINAL_HEADERS: Final = tuple(map("".join, product(("", ASSISTANT), [FINAL], ("", f" {CONSTRAIN}json"), [MESSAGE])))


def uses_harmony(args: ModelArgs, template: str) -> bool:
    """Harmony covers both reasoning and tool calls, so either parser flag, or the template, selects it for both."""
    named = {args.tool_call_parser, args.reasoning_parser} - {"auto", "none"}
    if PARSER in named and len(named) > 1:
        raise LaunchError(f"--tool-call-parser and --reasoning-parser must both be {PARSER}, if one is.")
    return PARSER in named or (not named and is_harmony(template))


def fit(conversation: Conversation, think: bool) -> Conversation:
    """Adapts the tools and the reasoning effort to the published template, which fails on much that the APIs allow."""
    kwargs = conversation.template_kwargs or {}
    effort = str(kwargs.get("reasoning_effort") or ("medium" if think else "low"))
    return replace(
        conversation,
        tools=conversation.tools and [_fit_tool(tool) for tool in conversation.tools],
        template_kwargs=kwargs | {"reasoning_effort": _EFFORTS.get(effort, effort)},
    )


def fit_messages(plain: list[Message]) -> list[Message]:
    """Gives each tool call its own message, because the published template renders only a message's first call."""
    return one_call_each(list(map(_fit_message, plain)))


def skip_reasoning(prompt: str) -> str:
    """Appends an empty analysis message. The model has no switch for reasoning, but answers directly after one."""
    return f"{prompt}{ANALYSIS}{MESSAGE}{END}{ASSISTANT}" if prompt.endswith(ASSISTANT) else prompt


def open_header(conversation: Conversation, tail: str) -> str:
    """Returns the header of the message that the answer continues, or "". `tail` is the end of the prompt."""
    if conversation.continue_final_message:
        return FINAL + MESSAGE
    return tail[tail.rindex(CHANNEL) :] if tail.endswith(MESSAGE) and CHANNEL in tail else ""


def answer_grammar(
    functions: list[Function], use: ToolUse, asked: Grammar | None, thinking: Thinking | None, header: str
) -> Grammar | None:
    """Returns the grammar for the text after the reasoning.

    With a `thinking_budget` there is always a grammar. Without a grammar, the model could get around the budget by
    starting a second analysis message.

    `asked` is the request's own grammar, and `header` is the result of `open_header`.
    """
    if header.startswith(FINAL):
        if use.required:
            raise InvalidRequestError((Field("tool_choice"), " cannot require a call in a continued message."))
        return asked
    has_budget = thinking is not None and thinking.budget is not None
    # In harmony a tool call ends the turn, so the client's ban on parallel calls needs no grammar. `parallel=False` is
    # used here only to make `tool_grammar` build a grammar when there is a budget and the request has no grammar of its
    # own.
    use = replace(use, parallel=bool(asked) or not has_budget)
    grammar = tool_grammar("harmony", functions, use, asked)
    if grammar is None and has_budget:
        grammar = Grammar("thinking_budget", "")
    return replace(grammar, leads=_FINAL_HEADERS) if grammar and grammar.kind != "tools" else grammar


def _fit_message(message: Message) -> Message:
    # The template treats the developer and system roles alike, and reads either only in the first message.
    if message["role"] == "developer":
        return message | {"role": "system"}
    if "tool_calls" in message and message["content"] and message.get("thinking"):
        # The template cannot render both reasoning and text before a tool call, so the text is appended to the
        # reasoning as a commentary message of its own.
        preamble = f"{END}{ASSISTANT}{COMMENTARY}{MESSAGE}{message['content']}"
        return message | {"thinking": f"{message['thinking']}{preamble}", "content": ""}
    return message


def _fit_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    function = function | {"description": function.get("description") or ""}
    match function:
        case {"parameters": {"properties": dict(listed)} as parameters}:
            function["parameters"] = parameters | {"properties": {key: _fit_default(listed[key]) for key in listed}}
    return tool | {"function": function}


def _fit_default(schema: Any) -> Any:
    """Converts the default of an `enum` or `oneOf` to a string, which the template assumes it to be."""
    match schema:
        case {"default": value} if not isinstance(value, str) and (schema.get("enum") or schema.get("oneOf")):
            return schema | {"default": json.dumps(value, ensure_ascii=False)}
    return schema
