"""Runs the chat parser on a text that is split in every way."""

from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import blocks, joined

FUNCTIONS = {"add": {}, "get.time": {}}


def write(name, *calls):
    return write_calls(FORMATS[name].calls[0], calls)


def stream(chunks, name=None, thinking=None, cut_short=False, functions=FUNCTIONS, **options):
    """Returns the pieces that the format called `name` makes of the chunks."""
    parser = create_parser(FORMATS[name] if name else ChatFormat(), thinking, functions, **options)
    pieces = [piece for chunk in chunks[:-1] for piece in parser.feed(chunk)]
    return joined(pieces + parser.finish(chunks[-1], cut_short))


def parse(text, *arguments, **options):
    """Parses the text whole, by character and in longer chunks, and returns the blocks that all must share."""
    whole = stream([text], *arguments, **options)
    for size in (1, 7):
        chunks = [text[at : at + size] for at in range(0, len(text), size)]
        assert stream([*chunks, ""], *arguments, **options) == whole, chunks
    return blocks(whole)
