"""Chooses where along a sequence its recurrent state is checkpointed.

A prefix hit also needs whole KV pages, so checkpoints lie at page boundaries. Every position in this file is a number
of pages: checkpoint 3 is the state after the first three pages.

The gaps between checkpoints grow geometrically with their distance from the sequence's end. An edit then recomputes no
more cached pages before it than lie after it, and a sequence of n pages needs only about log2(n) checkpoints.
"""

from bisect import bisect_left
from collections.abc import Container, Sequence
from itertools import pairwise

from headrace.core.chat_markers import ChatMarkers
from headrace.core.step import PAGE_TOKENS
from headrace.kv_cache.checkpoint_cache import Priority


def last_checkpoint(num_tokens: int) -> int:
    """Returns the last checkpoint from which a prompt of this length can resume. Its last token is always computed."""
    return (num_tokens - 1) // PAGE_TOKENS


def plan_checkpoints(
    tokens: list[int], prompt_length: int, start: int, fork: int, markers: ChatMarkers
) -> dict[int, Priority]:
    """Returns the checkpoints that a request should have once `tokens` are prefilled from checkpoint `start` on.

    `fork` is where the request leaves the prefix cache's KV, or 0. The result also names the likely checkpoints before
    `start`, which the request cannot write, but should keep.
    """
    after_markers = (index + 1 for index, token in enumerate(tokens[:prompt_length]) if token in markers.messages)
    boundaries = sorted({position // PAGE_TOKENS for position in after_markers} - {0})
    likely = [
        *boundaries[:1],  # the end of the system prompt, which the next chat shares
        *boundaries[-1:],  # the start of the answer, which the template may write differently in the next turn
        _first_reasoning(tokens, prompt_length, markers) // PAGE_TOKENS,
        last_checkpoint(prompt_length),  # for other samples of this prompt, and for a regenerated answer
        start,
    ]
    plan = dict.fromkeys(likely, Priority.LIKELY)
    if fork > start:
        plan[fork] = Priority.SHARED
    # Walk back from the end in steps as long as allowed. An edit tends to begin at a message, so those are preferred.
    preferred = sorted({*boundaries, *plan})
    checkpoint = last = last_checkpoint(len(tokens))
    while checkpoint > start:
        plan.setdefault(checkpoint, Priority.SPARE)
        earliest = _earliest_before(checkpoint, last)
        nearest = preferred[min(bisect_left(preferred, earliest), len(preferred) - 1)]
        checkpoint = nearest if earliest <= nearest < checkpoint else earliest
    plan.pop(0, None)
    return dict(sorted(plan.items()))


def redundant_checkpoints(checkpoints: Sequence[int], removable: Container[int], num_tokens: int) -> list[int]:
    """Returns those of `removable` that a sequence no longer needs. `checkpoints` lists all of its own, in order."""
    redundant, before, last = [], 0, last_checkpoint(num_tokens)
    for checkpoint, after in pairwise(checkpoints):
        if checkpoint in removable and before >= _earliest_before(after, last):
            redundant.append(checkpoint)
        else:
            before = checkpoint
    return redundant


def _earliest_before(checkpoint: int, last: int) -> int:
    """Returns how far back the checkpoint before this one may lie, in a sequence whose last checkpoint is `last`.

    The worst edit is in the page just before `checkpoint`. It has `last - checkpoint` whole pages after it, and may
    recompute as many before that page.
    """
    return checkpoint - 1 - (last - checkpoint)


def _first_reasoning(tokens: list[int], prompt_length: int, markers: ChatMarkers) -> int:
    """Returns the position at which the prompt's first reasoning begins, or 0 if it has none.

    Many templates keep reasoning during a run of tool calls, and drop all of it at the user's next message. The next
    prompt then diverges here. An empty pair of markers is what some of them leave behind, so it does not count.
    """
    for index in range(prompt_length if markers.reasoning else 0):
        if (end := markers.reasoning.get(tokens[index])) is not None and tokens[index + 1 : index + 2] != [end]:
            return index
    return 0
