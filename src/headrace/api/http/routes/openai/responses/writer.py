"""Formats a model's answer as a response object and as the events that stream it."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Final
from uuid import uuid4

from msgspec.json import encode

from headrace.api.http.routes.openai.broken_calls import BROKEN_ARGUMENTS
from headrace.api.http.routes.openai.custom_tools import InputDecoder, custom_input
from headrace.api.http.routes.openai.errors import error_body
from headrace.api.http.routes.openai.responses.built_in_tools import BuiltInKind, call_fields
from headrace.api.http.routes.openai.responses.compaction import Summary
from headrace.api.http.routes.openai.responses.items import Item, new_item_id
from headrace.api.http.routes.openai.responses.opaque import pack
from headrace.api.http.routes.openai.responses.reply_types import OutputTextPart, ReasoningTextPart, ResponseUsage
from headrace.api.http.routes.openai.responses.tools import OfferedTool
from headrace.core.errors import RequestError
from headrace.service.outputs.answer_reader import Block, CallArguments, CallStart, Reasoning, Text, ToolCall
from headrace.service.outputs.generate_reply import weight_versions
from headrace.service.outputs.response_store import ResponseStore, StoredResponse
from headrace.service.outputs.sample import Sample

Event = dict[str, Any]  # a `ResponseEvent`, or a `ResponseObject` that is being built

_STATUSES: Final = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "abort": "cancelled"}


class ResponseWriter:
    """The `BlockWriter` (see content_blocks.py) of the Responses API, where a content block is an "output item".

    Its methods yield the stream's events, and also build up the response object that `full` returns. The finished
    response is stored with its encoded `input_items`, unless the request turned `store` off.
    """

    def __init__(
        self,
        head: Event,
        tools: dict[str, OfferedTool],
        store: ResponseStore,
        input_items: bytes,
        packs_reasoning: bool,
    ) -> None:
        self._response: Event = head | {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._response |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        self._tools = tools
        self._store = store
        self._input_items = input_items
        self._packs_reasoning = packs_reasoning  # whether reasoning items get `encrypted_content`
        self._output: list[Item] = []
        self._item: Item = {}  # the open item, as `output_item.added` sent it
        self._built_in: BuiltInKind | None = None  # the built-in tool that the open item calls
        self._input_decoder = InputDecoder()
        self._sequence_numbers = count()

    def start(self, sample: Sample) -> Iterator[Event]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def open(self, first: Reasoning | Text | CallStart) -> Iterator[Event]:
        if isinstance(first, CallStart):
            tool = self._tools[first.name]
            empty = _empty_call(tool)
            self._built_in = None if tool.kind == "function" or tool.kind == "custom" else tool.kind
        else:
            empty, self._built_in = _empty_text(first), None
        self._item = {"id": new_item_id(empty["type"]), **empty, "status": "in_progress"}
        self._input_decoder = InputDecoder()
        if not self._built_in:
            yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if not isinstance(first, CallStart):
            yield self._item_event("content_part.added", content_index=0, part=_part(type(first)("")))

    def append(self, piece: Reasoning | Text | CallArguments) -> Iterator[Event]:
        if not isinstance(piece, CallArguments):
            yield self._text_event(piece, "delta", delta=piece.text)
        elif self._item["type"] == "function_call":
            yield self._item_event("function_call_arguments.delta", delta=piece.text)
        elif self._item["type"] == "custom_tool_call":
            yield from self._input_delta(self._input_decoder.feed(piece.text))

    def close(self, block: Block, incomplete: bool) -> Iterator[Event]:
        item = self._item | {"status": "incomplete" if incomplete else "completed"}
        if not isinstance(block, ToolCall):
            item["content"] = [_part(block)]
            if isinstance(block, Reasoning) and self._packs_reasoning:
                item["encrypted_content"] = pack(block.text)
            yield self._text_event(block, "done", text=block.text)
            yield self._item_event("content_part.done", content_index=0, part=_part(block))
        elif self._built_in:
            # Clients read such a call's arguments from its first event, so it is sent whole or not at all.
            if incomplete:
                return
            item |= call_fields(self._built_in, block.arguments)
            added = item | {"status": "in_progress"}
            yield self._event("output_item.added", output_index=len(self._output), item=added)
        elif not incomplete:
            yield from self._complete_call(item, block.arguments)
        # Clients run a call whatever its status. A function's broken arguments do not parse, but half of a script or a
        # patch might run, so a broken custom call stays empty.
        elif item["type"] == "function_call":
            yield from self.append(CallArguments(BROKEN_ARGUMENTS))
            item["arguments"] = block.arguments + BROKEN_ARGUMENTS
        yield from self._add_output(item)

    def finish(self, sample: Sample) -> Iterator[Event]:
        assert sample.outcome
        yield self._finish(_STATUSES[sample.outcome], [sample])

    def fail(self, error: RequestError) -> Iterator[Event]:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        cause = {"code": "context_length_exceeded" if exceeds_context(error) else code, "message": error.message}
        failed = {"status": "failed", "error": cause, "output": self._output, "store": False}
        yield self._event("failed", response=self._response | failed)

    def full(self) -> Event:
        return self._response

    def compacted(self, summary: Summary) -> Iterator[Event]:
        """Writes a whole response whose only output is a compaction item."""
        item = summary.item()
        yield from self.start(summary.samples[0])
        yield self._event("output_item.added", output_index=0, item=item)
        yield from self._add_output(item)
        yield self._finish("completed", summary.samples)

    def _complete_call(self, item: Item, arguments: str) -> Iterator[Event]:
        """Puts the arguments into the item, in the form that its kind of call has."""
        match item["type"]:
            case "function_call":
                item["arguments"] = arguments
                yield self._item_event("function_call_arguments.done", name=item["name"], arguments=arguments)
            case "custom_tool_call":
                item["input"] = custom_input(arguments)
                yield from self._input_delta(self._input_decoder.finish(arguments))
                yield self._item_event("custom_tool_call_input.done", input=item["input"])

    def _input_delta(self, text: str) -> Iterator[Event]:
        if text:
            yield self._item_event("custom_tool_call_input.delta", delta=text)

    def _add_output(self, item: Item) -> Iterator[Event]:
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _finish(self, status: str, samples: Sequence[Sample]) -> Event:
        self._response = self._response | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": usage(samples),
            **weight_versions(samples[-1]),  # at the top level, because `metadata` belongs to the caller in this API
        }
        if self._response["store"]:
            stored = StoredResponse(encode(self._response), self._input_items)
            self._response["store"] = self._store.add(self._response["id"], stored)
            self._store.add_items(self._response["id"], {item["id"]: encode(item) for item in self._output})
        return self._event("completed" if status == "completed" else "incomplete", response=self._response)

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, **fields: object) -> Event:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _text_event(self, piece: Reasoning | Text, stage: str, **fields: object) -> Event:
        if isinstance(piece, Reasoning):
            return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)


def exceeds_context(error: RequestError) -> bool:
    return error_body(error)["error"]["code"] == "context_length_exceeded"


def usage(samples: Sequence[Sample]) -> ResponseUsage:
    input_tokens = sum(len(sample.prompt_ids) for sample in samples)
    output_tokens = sum(sample.completion_tokens for sample in samples)
    cached_tokens = sum(sample.cached_tokens for sample in samples)
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": sum(sample.reasoning_tokens for sample in samples)},
        "total_tokens": input_tokens + output_tokens,
    }


def _empty_text(first: Reasoning | Text) -> Item:
    if isinstance(first, Reasoning):
        return {"type": "reasoning", "summary": [], "content": []}
    return {"type": "message", "role": "assistant", "content": []}


def _empty_call(tool: OfferedTool) -> Item:
    call: Item = {"call_id": f"call_{uuid4().hex[:24]}"}
    names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    match tool.kind:
        case "function":
            return {"type": "function_call", **call, **names, "arguments": ""}
        case "custom":
            return {"type": "custom_tool_call", **call, **names, "input": ""}
    return {"type": f"{tool.kind}_call", **call}


def _part(piece: Reasoning | Text) -> ReasoningTextPart | OutputTextPart:
    if isinstance(piece, Reasoning):
        return {"type": "reasoning_text", "text": piece.text}
    return {"type": "output_text", "text": piece.text, "annotations": [], "logprobs": []}
