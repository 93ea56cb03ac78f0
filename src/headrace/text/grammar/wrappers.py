"""Lets a constrained answer sit between the markers that a chat format puts around its text."""

from itertools import product

from headrace.text.chat.formats.description import ChatFormat
from headrace.text.grammar.tags import MarkerBuilder
from headrace.text.grammar.tree import Concat, Node, choice, optional


def answer_leads(chat_format: ChatFormat, in_text: bool) -> tuple[str, ...]:
    """Returns each string that may come before an answer's text. With `in_text`, the prompt has begun that text.

    The prompt may have written the start of a message, or a marker that merely wraps the text. A message's header is
    required, because the parser would otherwise take some texts for one.
    """
    if in_text or not (chat_format.text_starts or chat_format.message_start):
        return ()
    if not chat_format.message_start:
        return ("", *chat_format.text_starts)
    # The first header is the answer's. Those that do not begin as it does are for remarks before a tool call.
    first, *others = chat_format.text_starts or ("",)
    headers = first, *(each for each in others if each.startswith(first.rpartition("<")[0]))
    return tuple(map("".join, product(("", chat_format.message_start), headers)))


def wrap_answer(answer: Node, leads: tuple[str, ...], tails: tuple[str, ...], markers: MarkerBuilder) -> Node:
    """Returns a node for one of `leads`, if there are any, then the answer, then any of `tails` in their order."""
    if tails:
        answer = Concat([answer, *(optional(markers.tokenized(tail)) for tail in tails)])
    return Concat([choice(list(map(markers.tokenized, leads))), answer]) if leads else answer
