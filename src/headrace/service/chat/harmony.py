"""Chat in harmony, gpt-oss's format: its reasoning efforts, and grammars that allow for its message headers.

In harmony, the model's output is a series of messages, and each message's header names a channel. The `analysis`
channel holds reasoning, `commentary` holds tool calls and any text before them, and `final` holds the answer.
"""

from itertools import product
from typing import Final

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.constraint import Grammar, Thinking
from headrace.core.errors import Field, InvalidRequestError, LaunchError
from headrace.service.chat.continuation import is_only_reasoning
from headrace.service.chat.tools import tool_grammar
from headrace.service.protocol.call import Conversation, ToolUse
from headrace.text.chat.message import normalize_messages
from headrace.text.chat.parsers.harmony import (
    ANALYSIS,
    ASSISTANT,
    CHANNEL,
    CONSTRAIN,
    END,
    FINAL,
    MESSAGE,
    PARSER,
    is_harmony,
)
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
    """Sets the reasoning effort to one that the model knows."""
    kwargs = conversation.template_kwargs or {}
    effort = str(kwargs.get("reasoning_effort") or ("medium" if think else "low"))
    return replace(conversation, template_kwargs=kwargs | {"reasoning_effort": _EFFORTS.get(effort, effort)})


def skip_reasoning(prompt: str) -> str:
    """Appends an empty analysis message. The model has no switch for reasoning, but answers directly after one."""
    return f"{prompt}{ANALYSIS}{MESSAGE}{END}{ASSISTANT}" if prompt.endswith(ASSISTANT) else prompt


def open_header(conversation: Conversation, tail: str) -> str:
    """Returns the header of the message that the answer continues, or "". `tail` is the end of the prompt."""
    if conversation.continue_final_message:
        in_reasoning = any(map(is_only_reasoning, normalize_messages(conversation.messages[-1:])))
        return (ANALYSIS if in_reasoning else FINAL) + MESSAGE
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
