"""Formats replies to a chat request with `functions`, OpenAI's older form of `tools`, which allows one call."""

from typing import Any

from headrace.api.http.routes.openai.reply import ChoiceContent, ChoiceWriter
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta


class FunctionCallWriter:
    """Wraps chat's `ChoiceWriter`, and reports the call as `function_call` in place of `tool_calls`."""

    def __init__(self, writer: ChoiceWriter) -> None:
        self._writer = writer
        self.full_object, self.chunk_object = writer.full_object, writer.chunk_object

    def full(self, generation: Generation, delta: Delta) -> ChoiceContent:
        return _with_function_call({**self._writer.full(generation, delta)}, "message", delta)

    def chunk(self, generation: Generation, delta: Delta) -> tuple[ChoiceContent, bool]:
        content, has_output = self._writer.chunk(generation, delta)
        return _with_function_call({**content}, "delta", delta), has_output


def _with_function_call(content: dict[str, Any], key: str, delta: Delta) -> ChoiceContent:
    message = content[key]
    # The grammar allows one call. A second could only follow a broken one, and must not be appended to its arguments.
    if (calls := message.get("tool_calls")) and calls[0].get("index", 0) == 0:
        message["function_call"] = calls[0]["function"]
    if key == "delta":
        message.pop("tool_calls", None)
    else:
        message["tool_calls"] = None
    return content | {"finish_reason": "function_call"} if delta.sample.outcome == "tool_calls" else content
