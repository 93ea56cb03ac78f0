"""Proves a chat format: what the template writes must parse back to what the template was given."""

import json
from collections.abc import Sequence
from typing import Final

from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.description import ChatFormat, ReasoningFormat
from headrace.text.chat.formats.marker_text import without_leading
from headrace.text.chat.formats.probes import FIRST, FUNCTIONS, REASONING, TEXT, Call, Probes, Turn
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import Block, Reasoning, Text, ToolCall, blocks

# Where the output is a series of messages, one of these headers may come before the reasoning's start marker.
_MESSAGE_STARTS: Final = frozenset(each.message_start for each in FORMATS.values())


def reads_reasoning(reasoning: ReasoningFormat, turn: Turn) -> bool:
    """Returns whether the markers enclose exactly the reasoning of a turn that has some."""
    before, _, after = turn.output.partition(REASONING)
    if not after.strip():
        return False
    header, start, rest = before.strip().rpartition(reasoning.start)
    is_open = reasoning.always or turn.prompt.rstrip().endswith((reasoning.start, *dict(reasoning.variants)))
    opened = not rest and (header.strip() in _MESSAGE_STARTS if start else is_open)
    # A template may leave reasoning open before a call, as Apertus's does.
    return opened and (after.lstrip().startswith(reasoning.end) or bool(turn.calls and reasoning.end not in after))


def reads_text(chat_format: ChatFormat, probes: Probes) -> bool:
    """Returns whether an answer without calls parses back to its text, and to its reasoning if it has any."""
    turns = probes.text, chat_format.reasoning and probes.reasoning
    return all(reads_turn(chat_format, turn) for turn in turns if turn and not turn.calls)


def reads_calls(chat_format: ChatFormat, probes: Probes) -> bool:
    """Returns whether calls parse back to the same names and arguments, with no text left over.

    If the template writes no calls, the only thing to check is that the format reads what it writes itself.
    """
    if probes.one_call is None:
        return reads_turn(
            chat_format, Turn("", write_calls(chat_format.calls[0], as_tool_calls([FIRST])), "", (FIRST,))
        )
    alone = probes.one_call, probes.two_calls, probes.hard_call, probes.empty_call
    # A marker that stays in the text beside a call does not make the call wrong. `misread_turn` reports it.
    accompanied = probes.text_and_call, probes.reasoning_and_call
    return all(reads_turn(chat_format, turn) for turn in alone if turn) and all(
        _has_calls(_parse(chat_format, turn), turn.calls) for turn in accompanied if turn
    )


def misread_turn(chat_format: ChatFormat, probes: Probes) -> Turn | None:
    """Returns a turn whose text or reasoning does not parse back exactly, although its calls do."""
    turns = probes.text, probes.reasoning, probes.text_and_call, probes.reasoning_and_call
    misread = (turn for turn in turns if turn and not reads_turn(chat_format, turn))
    return next((turn for turn in misread if _has_calls(_parse(chat_format, turn), turn.calls)), None)


def reads_turn(chat_format: ChatFormat, turn: Turn) -> bool:
    """Returns whether a turn parses back to exactly the reasoning, text and calls that it shows."""
    parsed = _parse(chat_format, turn)
    prose = [each for each in parsed if not isinstance(each, ToolCall)]
    expected = [each for each in (Reasoning(REASONING), Text(TEXT)) if each.text in turn.output]
    # gpt-oss's template writes the text beside a call as reasoning.
    is_right = prose == expected or (bool(turn.calls) and expected == [Text(TEXT)] and prose == [Reasoning(TEXT)])
    return is_right and _has_calls(parsed, turn.calls)


def without_empty_reasoning(turn: Turn, reasoning: ReasoningFormat | None) -> str:
    """Returns the output of a turn that has no reasoning, where templates write both markers, one of them or none."""
    return without_leading(turn.output, reasoning.markers if reasoning else ())


def as_tool_calls(calls: Sequence[Call]) -> list[ToolCall]:
    return [ToolCall(call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in calls]


def _has_calls(parsed: list[Block], calls: Sequence[Call]) -> bool:
    found = [(each.name, json.loads(each.arguments)) for each in parsed if isinstance(each, ToolCall)]
    # The values are compared as JSON, because in Python `False` equals 0.
    return json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)


def _parse(chat_format: ChatFormat, turn: Turn) -> list[Block]:
    reasoning, thinking, output = chat_format.reasoning, None, turn.output
    if reasoning and REASONING in output:
        # If the turn lacks the start marker, the generation prompt has it.
        thinking = reasoning.after(
            reasoning.start if output.lstrip().startswith(REASONING) else turn.prompt, wanted=True
        )
    elif not (chat_format.message_start and TEXT in output and turn.calls):
        output = without_empty_reasoning(turn, reasoning)
    parser = create_parser(chat_format, thinking, FUNCTIONS if chat_format.calls else {})
    parsed = blocks(parser.finish(output, cut_short=False))
    # The line breaks around markers differ from one template to the next, and do not matter here.
    trimmed = (each if isinstance(each, ToolCall) else type(each)(each.text.strip()) for each in parsed)
    return [each for each in trimmed if isinstance(each, ToolCall) or each.text]
