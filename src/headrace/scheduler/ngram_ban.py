"""The tokens that would repeat an n-gram."""

from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.sampling import RepeatBan


def repeating(ban: RepeatBan, tokens: list[int], draft_tokens: list[int]) -> frozenset[int]:
    """After a request's `tokens`, and then its `draft_tokens`."""
    recent, lead = (tokens[-ban.window :] + draft_tokens)[-ban.window :], ban.size - 1
    if lead:
        ending, last = recent[-lead:], recent[-1]
        places = (at for at in range(lead, len(recent)) if recent[at - 1] == last)
        recent = [recent[at] for at in places if recent[at - lead : at] == ending]
    return frozenset(token for token in recent if token < FIRST_PSEUDO_TOKEN) - ban.exempt
