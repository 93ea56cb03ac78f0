"""Replies that are a list of blocks, which a stream opens, grows and closes one by one."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from starlette.types import ASGIApp

from headrace.api.http.json_responses import Json
from headrace.api.http.streams import Events, event_stream
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.outputs.answer_reader import Piece, ToolCall, joined
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.call import Call
from headrace.service.protocol.parsing import renamed
from headrace.service.service import Service

Event = dict[str, Any]


class BlockWriter(Protocol):
    """One dialect's words for one answer. A whole reply is written as a stream too, so the two cannot differ."""

    def start(self, choice: Sample) -> Iterator[Event]: ...

    def open(self, first: Piece) -> Iterator[Event]: ...

    def grow(self, piece: Piece) -> Iterator[Event]: ...

    def close(self, block: Piece, cut_short: bool) -> Iterator[Event]: ...

    def finish(self, choice: Sample) -> Iterator[Event]: ...

    def fail(self, error: RequestError) -> Iterator[Event]: ...

    def whole(self) -> Event:
        """The reply, once it has finished."""


async def respond_in_blocks(service: Service, call: Call, writer: BlockWriter, names: Mapping[str, str]) -> ASGIApp:
    async def submit() -> Generation:
        try:
            return await service.submit(call)
        except InvalidRequestError as error:
            raise renamed(error, names) from None

    async def open_stream() -> Events:
        generation = await submit()
        return Events(generation, _Blocks(generation, writer).read)

    if call.stream:
        return await event_stream(open_stream(), writer.fail, named=True)
    with await submit() as generation:
        (delta,) = await generation.result()
    _Blocks(generation, writer).events(delta)
    return Json(writer.whole())


class _Blocks:
    def __init__(self, generation: Generation, writer: BlockWriter) -> None:
        self._generation = generation
        self._writer = writer
        self._open: list[Piece] = []

    async def read(self) -> list[Event] | None:
        deltas = await self._generation.read()
        return self.events(deltas[0]) if deltas else None

    def events(self, delta: Delta) -> list[Event]:
        choice = delta.choice
        events = [*self._writer.start(choice)] if delta.first else []
        for piece in delta.pieces:
            events += self._add(piece)
        if failure := choice.failure:
            events += self._writer.fail(failure)
        elif choice.ending:
            events += self._close(cut_short=choice.outcome in ("length", "abort"))
            events += self._writer.finish(choice)
        return events

    def _add(self, piece: Piece) -> Iterator[Event]:
        if not self._open or type(piece) is not type(self._open[0]):
            yield from self._close(cut_short=False)
            yield from self._writer.open(piece)
        self._open.append(piece)
        yield from self._writer.grow(piece)
        if isinstance(piece, ToolCall):
            yield from self._close(cut_short=False)

    def _close(self, cut_short: bool) -> Iterator[Event]:
        pieces, self._open = self._open, []
        for block in joined(pieces):
            yield from self._writer.close(block, cut_short)
