"""What an answer is made of."""

from msgspec import Struct


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class Text(Struct, frozen=True, gc=False):
    text: str


class ToolCall(Struct, frozen=True, gc=False):
    """Always whole: the function was offered, and `arguments` is a JSON object."""

    name: str
    arguments: str


Piece = Reasoning | Text | ToolCall
