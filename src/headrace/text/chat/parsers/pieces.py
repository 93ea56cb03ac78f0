"""The pieces into which the parsers split a model's output."""

from msgspec import Struct


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class Text(Struct, frozen=True, gc=False):
    text: str


class ToolCall(Struct, frozen=True, gc=False):
    """A complete call: the request offered this function, and `arguments` is a JSON object."""

    name: str
    arguments: str


Piece = Reasoning | Text | ToolCall
