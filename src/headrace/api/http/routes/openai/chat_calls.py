"""Formats the tool calls of a chat completion, whole or streamed."""

from collections.abc import Container
from uuid import uuid4

from headrace.api.http.routes.openai.broken_calls import BROKEN_ARGUMENTS
from headrace.api.http.routes.openai.custom_tools import custom_input
from headrace.api.http.routes.openai.reply_types import (
    CalledFunctionDelta,
    ChatCustomCall,
    ChatCustomCallDelta,
    ChatToolCall,
    ChatToolCallDelta,
)
from headrace.service.outputs.answer_reader import (
    BrokenCall,
    CallArguments,
    CallEnd,
    CallStart,
    Piece,
    ToolCall,
    blocks,
)


def whole_calls(pieces: list[Piece], custom_names: Container[str]) -> list[ChatToolCall | ChatCustomCall]:
    return [
        _custom_call(block) if block.name in custom_names else _function_call(block)
        for block in blocks(pieces)
        if isinstance(block, ToolCall)
    ]


class CallStream:
    """Turns the pieces of one sample into `tool_calls` deltas.

    A function's arguments stream as they are written. A custom call is sent whole once it is complete, because a client
    could not tell half of its input from all of it.
    """

    def __init__(self, custom_names: Container[str]) -> None:
        self._custom_names = custom_names
        self._index = -1  # of the last call that the client has heard of
        self._held: list[Piece] = []  # the open custom call

    def deltas(self, pieces: list[Piece]) -> list[ChatToolCallDelta | ChatCustomCallDelta]:
        """Returns at most one delta for each call, because OpenAI's SDK cannot merge two within a chunk."""
        deltas: list[ChatToolCallDelta | ChatCustomCallDelta] = []
        function: CalledFunctionDelta | None = None  # the open function call's part of `deltas`
        for piece in pieces:
            if self._held or (isinstance(piece, CallStart) and piece.name in self._custom_names):
                deltas += self._hold(piece)
            elif isinstance(piece, CallStart):
                self._index += 1
                function = {"name": piece.name, "arguments": ""}
                deltas.append({"index": self._index, "id": _call_id(), "type": "function", "function": function})
            elif isinstance(piece, CallArguments | BrokenCall):
                if function is None:
                    function = {"arguments": ""}
                    deltas.append({"index": self._index, "function": function})
                function["arguments"] += BROKEN_ARGUMENTS if isinstance(piece, BrokenCall) else piece.text
        return deltas

    def _hold(self, piece: Piece) -> list[ChatCustomCallDelta]:
        """Adds a piece to the open custom call, and returns the call if that completes it."""
        self._held.append(piece)
        if not isinstance(piece, CallEnd | BrokenCall):
            return []
        held, self._held = self._held, []
        calls = [block for block in blocks(held) if isinstance(block, ToolCall)]
        self._index += len(calls)
        return [{"index": self._index, **_custom_call(call)} for call in calls]


def _function_call(call: ToolCall) -> ChatToolCall:
    return {"id": _call_id(), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _custom_call(call: ToolCall) -> ChatCustomCall:
    return {"id": _call_id(), "type": "custom", "custom": {"name": call.name, "input": custom_input(call.arguments)}}


def _call_id() -> str:
    return f"call_{uuid4().hex[:24]}"
