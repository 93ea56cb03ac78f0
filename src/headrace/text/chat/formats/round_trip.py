"""Proves a chat format: what the template writes must parse back to what the template was given."""

import json
from collections.abc import Sequence

from headrace.core.constraint import Thinking
from headrace.text.chat.formats.description import ChatFormat, ReasoningFormat
from headrace.text.chat.formats.marker_text import without_leading
from headrace.text.chat.formats.probes import FIRST, FUNCTIONS, REASONING, TEXT, Call, Probes, Turn
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import Block, Reasoning, Text, ToolCall, blocks


def reads_reasoning(reasoning: ReasoningFormat, turn: Turn) -> bool:
    """Returns whether the markers enclose exactly the reasoning of a turn that has some."""
    thinking = reasoning.after(turn.prompt, wanted=True)
    before, _, after = turn.output.partition(REASONING)
    if thinking is None or not after.strip():
        return False
    # A header may come before the start marker. A template may leave reasoning open before a call, as Apertus's does.
    opened = before.rstrip().endswith(reasoning.start) or (thinking.begun and not before.strip())
    return opened and (after.lstrip().startswith(reasoning.end) or bool(turn.calls and reasoning.end not in after))


def reads_text(chat_format: ChatFormat, probes: Probes) -> bool:
    """Returns whether an answer without calls parses back to its text, and to its reasoning if it has any."""
    if (turn := probes.text) is None:
        return True
    if _parse(chat_format, None, without_empty_reasoning(turn, chat_format.reasoning)) != [Text(TEXT)]:
        return False
    if (turn := probes.reasoning) is None or turn.calls or chat_format.reasoning is None:
        return True
    thinking = chat_format.reasoning.after(turn.prompt, wanted=True)
    return _parse(chat_format, thinking, turn.output) == [Reasoning(REASONING), Text(TEXT)]


def reads_calls(chat_format: ChatFormat, probes: Probes) -> bool:
    """Returns whether calls parse back to the same names and arguments, with no text left over.

    If the template writes no calls, the only thing to check is that the format reads what it writes itself.
    """
    if probes.one_call is None:
        return _are_calls(_parse(chat_format, None, write_calls(chat_format.calls[0], as_tool_calls([FIRST]))), [FIRST])
    return all(
        _are_calls(_parse(chat_format, None, without_empty_reasoning(turn, chat_format.reasoning)), turn.calls)
        for turn in (probes.one_call, probes.two_calls, probes.hard_call)
        if turn
    )


def without_empty_reasoning(turn: Turn, reasoning: ReasoningFormat | None) -> str:
    """Returns the output of a turn that has no reasoning, where templates write both markers, one of them or none."""
    return without_leading(turn.output, reasoning.markers if reasoning else ())


def as_tool_calls(calls: Sequence[Call]) -> list[ToolCall]:
    return [ToolCall(call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in calls]


def _are_calls(parsed: list[Block], calls: Sequence[Call]) -> bool:
    found = [(each.name, json.loads(each.arguments)) if isinstance(each, ToolCall) else None for each in parsed]
    # The values are compared as JSON, because in Python `False` equals 0.
    return json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)


def _parse(chat_format: ChatFormat, thinking: Thinking | None, output: str) -> list[Block]:
    parser = create_parser(chat_format, thinking, FUNCTIONS if chat_format.calls else {})
    parsed = blocks(parser.finish(output, cut_short=False))
    # The line breaks around markers differ from one template to the next, and do not matter here.
    trimmed = (each if isinstance(each, ToolCall) else type(each)(each.text.strip()) for each in parsed)
    return [each for each in trimmed if isinstance(each, ToolCall) or each.text]
