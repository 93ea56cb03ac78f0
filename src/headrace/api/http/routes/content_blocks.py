"""Builds the replies of the Responses and Messages APIs, which are lists of content blocks.

The service parses a model's output into "pieces", each of which is some reasoning, some answer text or a part of a tool
call. A content block is a run of consecutive reasoning pieces, a run of consecutive text pieces, or one tool call.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

from starlette.types import ASGIApp

from headrace.api.http.reply.json_responses import JsonResponse
from headrace.api.http.reply.sse import EventSource, event_stream
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.outputs.answer_reader import (
    Block,
    BrokenCall,
    CallArguments,
    CallEnd,
    CallStart,
    Piece,
    Reasoning,
    Text,
    ToolCall,
)
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.call import Call
from headrace.service.service import Service

Event = Mapping[str, object]


class BlockWriter(Protocol):
    """Formats one sample as the stream events of one API.

    The methods are called in this order: `start`; then `open`, `append` for each piece, and `close` for each block; and
    at last `finish`, or `fail` at any point. A reply that is not streamed is built by the same methods, with their
    events discarded, so the two forms cannot differ.
    """

    def start(self, sample: Sample) -> Iterator[Event]: ...

    def open(self, first: Reasoning | Text | CallStart) -> Iterator[Event]:
        """Opens an empty block of the kind that `first` begins."""

    def append(self, piece: Reasoning | Text | CallArguments) -> Iterator[Event]: ...

    def close(self, block: Block, incomplete: bool) -> Iterator[Event]:
        """Closes the open block. `block` is all its pieces joined.

        An incomplete block is text that was cut short, or a broken call, whose arguments are not valid JSON. Only a
        stream has broken calls.
        """

    def finish(self, sample: Sample) -> Iterator[Event]: ...

    def fail(self, error: RequestError) -> Iterator[Event]: ...

    def full(self) -> Event:
        """Returns the non-streaming reply. Call it after `finish`."""


async def respond_in_blocks(
    service: Service, call: Call, writer: BlockWriter, field_names: Mapping[str, str]
) -> ASGIApp:
    """Submits `call`, and returns its streamed or full response.

    `field_names` maps `/generate`'s field names to this API's, for error messages.
    """

    async def submit() -> Generation:
        try:
            return await service.submit(call)
        except InvalidRequestError as error:
            raise error.with_field_names(field_names) from None

    async def open_stream() -> EventSource:
        generation = await submit()
        return EventSource(generation, _BlockStream(generation, writer).read)

    if call.stream:
        return await event_stream(open_stream(), writer.fail, named=True)
    with await submit() as generation:
        (delta,) = await generation.result()
    _BlockStream(generation, writer).events(delta)
    return JsonResponse(writer.full())


class _BlockStream:
    """Groups a sample's pieces into blocks, and passes them to a `BlockWriter`.

    A block ends when the kind of piece changes. Each tool call is a block of its own, and the raw text of a broken
    call follows it as text.
    """

    def __init__(self, generation: Generation, writer: BlockWriter) -> None:
        self._generation = generation
        self._writer = writer
        self._first: Reasoning | Text | CallStart | None = None  # the piece that opened the open block
        self._texts: list[str] = []

    async def read(self) -> list[Event] | None:
        deltas = await self._generation.read()
        return self.events(deltas[0]) if deltas else None

    def events(self, delta: Delta) -> list[Event]:
        sample = delta.sample
        events: list[Event] = [*self._writer.start(sample)] if delta.first else []
        for piece in delta.pieces:
            events += self._add(piece)
        if failure := sample.failure:
            events += self._writer.fail(failure)
        elif sample.finish_info:
            events += self._close(incomplete=sample.outcome in ("length", "abort"))
            events += self._writer.finish(sample)
        return events

    def _add(self, piece: Piece) -> Iterator[Event]:
        match piece:
            case CallStart():
                yield from self._open(piece)
            case CallEnd():
                yield from self._close(incomplete=False)
            case BrokenCall():
                yield from self._close(incomplete=True)
                if piece.text:
                    yield from self._add(Text(piece.text))
            case _:
                if not isinstance(piece, CallArguments) and type(piece) is not type(self._first):
                    yield from self._open(piece)
                self._texts.append(piece.text)
                yield from self._writer.append(piece)

    def _open(self, first: Reasoning | Text | CallStart) -> Iterator[Event]:
        yield from self._close(incomplete=False)
        self._first = first
        yield from self._writer.open(first)

    def _close(self, incomplete: bool) -> Iterator[Event]:
        first, text = self._first, "".join(self._texts)
        self._first, self._texts = None, []
        if first is not None:
            block = ToolCall(first.name, text) if isinstance(first, CallStart) else type(first)(text)
            yield from self._writer.close(block, incomplete)
