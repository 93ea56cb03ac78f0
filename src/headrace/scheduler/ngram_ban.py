"""Finds the tokens that would repeat an n-gram."""

from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.sampling import NgramBan


def banned_tokens(ban: NgramBan, tokens: list[int], draft_tokens: list[int]) -> frozenset[int]:
    """Returns the tokens that `ban` forbids after a request's `tokens` and `draft_tokens`."""
    recent, lead = (tokens[-ban.window :] + draft_tokens)[-ban.window :], ban.size - 1
    if lead:
        suffix, last = recent[-lead:], recent[-1]
        places = (at for at in range(lead, len(recent)) if recent[at - 1] == last)
        recent = [recent[at] for at in places if recent[at - lead : at] == suffix]
    return frozenset(token for token in recent if token < FIRST_PSEUDO_TOKEN) - ban.exempt
