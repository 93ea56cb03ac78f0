"""The pieces into which the parsers split a model's output, and the blocks that those pieces add up to.

A tool call arrives as a `CallStart`, any number of `CallArguments`, and then either a `CallEnd` or a `BrokenCall`.
No other piece comes between them, and a parser ends the open call before the output ends.
"""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class Text(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    """The start of a call to a function that the request offered."""

    name: str


class CallArguments(Struct, frozen=True, gc=False):
    """The next fragment of the open call's arguments, which are a JSON object.

    The closing brace comes only with a valid call, so the fragments of a broken call never parse as JSON.
    """

    text: str


class CallEnd(Struct, frozen=True, gc=False):
    """The open call is complete and valid."""


class BrokenCall(Struct, frozen=True, gc=False):
    """The open call was cut short, or is malformed. `text` is all the raw output that the call consumed."""

    text: str


class ToolCall(Struct, frozen=True, gc=False):
    """A complete call: the request offered this function, and `arguments` is a JSON object."""

    name: str
    arguments: str


Piece = Reasoning | Text | CallStart | CallArguments | CallEnd | BrokenCall
Block = Reasoning | Text | ToolCall


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Merges each run of reasoning, of text or of argument fragments into one piece."""
    result: list[Piece] = []
    for kind, run in groupby(pieces, type):
        if issubclass(kind, Reasoning | Text | CallArguments):
            result.append(kind("".join(piece.text for piece in run if isinstance(piece, kind))))
        else:
            result += run
    return result


def broken_calls_as_text(pieces: Iterable[Piece]) -> list[Piece]:
    """Replaces each broken call in a whole output by its raw text."""
    result: list[Piece] = []
    call_start = 0
    for piece in pieces:
        if isinstance(piece, CallStart):
            call_start = len(result)
        if isinstance(piece, BrokenCall):
            result[call_start:] = [Text(piece.text)] if piece.text else []
        else:
            result.append(piece)
    return joined(result)


def blocks(pieces: Iterable[Piece]) -> list[Block]:
    """Folds a whole output into runs of reasoning, runs of text and complete calls. A broken call becomes text."""
    result: list[Block] = []
    name = ""
    for piece in broken_calls_as_text(pieces):
        match piece:
            case Reasoning() | Text():
                result.append(piece)
            case CallStart():
                name = piece.name
            case CallArguments():
                result.append(ToolCall(name, piece.text))
    return result
