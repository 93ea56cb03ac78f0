"""Finds a vocabulary's `ChatMarkers`."""

from collections.abc import Set

from headrace.core.chat_markers import ChatMarkers
from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.names import REASONING_PARSERS
from headrace.text.tokenizer import Tokenizer


def find_chat_markers(tokenizer: Tokenizer, eos_token_ids: Set[int]) -> ChatMarkers:
    """Any special token may delimit messages, unless it marks reasoning. A wrong guess costs only a checkpoint."""
    ids = {text: token for token, text in tokenizer.added_tokens.items()}
    # In a series of messages, the marker that ends the reasoning ends other messages too.
    in_messages = {each.reasoning for each in FORMATS.values() if each.message_start}
    formats = [each for each in REASONING_PARSERS.values() if each not in in_messages]
    reasoning = {ids[each.start]: ids[each.end] for each in formats if each.start in ids and each.end in ids}
    messages = (tokenizer.special_ids - {*reasoning, *reasoning.values()}) | eos_token_ids
    return ChatMarkers(messages, reasoning, frozenset(eos_token_ids))
