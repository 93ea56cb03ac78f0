"""Finds the tokens that would repeat an n-gram."""

from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.sampling import NgramBan


def banned_tokens(ban: NgramBan, tokens: list[int], draft_tokens: list[int]) -> frozenset[int]:
    """Returns the tokens that `ban` forbids after a request's `tokens` and `draft_tokens`."""
    recent = (tokens[-ban.window :] + draft_tokens)[-ban.window :]
    candidates = recent  # An n-gram of one token bans every recent token.
    if prefix_length := ban.size - 1:
        # A token is banned if the sequence's last `prefix_length` tokens also occur earlier, followed by that token.
        # `positions` keeps only the places where the very last token matches, which avoids building a slice at most
        # places.
        prefix, last = recent[-prefix_length:], recent[-1]
        positions = (at for at in range(prefix_length, len(recent)) if recent[at - 1] == last)
        candidates = [recent[at] for at in positions if recent[at - prefix_length : at] == prefix]
    return frozenset(token for token in candidates if token < FIRST_PSEUDO_TOKEN) - ban.exempt
