"""Chooses where along a sequence its recurrent state is checkpointed.

A prefix hit also needs whole KV pages, so checkpoints lie at page boundaries. Every position in this file is a number
of pages: checkpoint 3 is the state after the first three pages.

The gaps between checkpoints grow geometrically with their distance from the sequence's end. An edit then recomputes no
more cached pages before it than lie after it, and a sequence of n pages needs only about log2(n) checkpoints.
"""

from bisect import bisect_left
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Final

from headrace.core.chat_markers import ChatMarkers
from headrace.core.step import PAGE_TOKENS
from headrace.kv_cache.checkpoint_cache import Priority

# A prompt without messages gives no hint of where a shared prefix ends. It gets a checkpoint here, at twice this
# position and so on, so that a second prompt reuses at least half of any longer prefix.
_MIN_UNMARKED_PREFIX: Final = 256 // PAGE_TOKENS


class CheckpointPlan:
    """The checkpoints that a request should have once `tokens` are prefilled from checkpoint `start` on.

    `fork` is where the request leaves the prefix cache's KV, or 0. The plan also names the likely checkpoints before
    `start`, which the request cannot write, but should keep.
    """

    def __init__(self, tokens: list[int], prompt_length: int, start: int, fork: int, markers: ChatMarkers) -> None:
        prompt, prompt_end = tokens[:prompt_length], _last_checkpoint(prompt_length)
        after_markers = [index + 1 for index, token in enumerate(prompt) if token in markers.messages]
        boundaries = sorted({position // PAGE_TOKENS for position in after_markers} - {0})
        message_ends = [
            position // PAGE_TOKENS
            for position in after_markers
            if position >= PAGE_TOKENS and prompt[position - 1] in markers.message_ends
        ]
        reasoning = _first_reasoning(prompt, markers)
        # The next turn may drop everything from here on. The checkpoints before this one are therefore spaced as if the
        # sequence ended here, however long the model then reasons.
        self._lasting = reasoning // PAGE_TOKENS or prompt_end
        # A prompt that opens reasoning, but has none from earlier turns, suggests a template that drops it.
        self._drops_answer = bool(after_markers) and reasoning >= after_markers[-1]
        # The next chat shares the system prompt. That ends at the first boundary, unless it has special tokens of its
        # own, as some templates put around tools.
        likely = [*boundaries[:1], *message_ends[:1]]
        if not self._drops_answer:
            # The next turn may write the answer's header differently. Other samples resume from the prompt's end.
            likely += [*boundaries[-1:], prompt_end]
        # The checkpoints from which later requests are expected to resume. The last is the most valuable.
        self.likely: Final = [each for each in (*likely, self._lasting) if each]
        num_doublings = 0 if boundaries else (prompt_end // _MIN_UNMARKED_PREFIX).bit_length()
        self._unmarked_prefixes = {_MIN_UNMARKED_PREFIX << doubling for doubling in range(num_doublings)}
        self._start = start
        priorities = dict.fromkeys([*self.likely, start], Priority.LIKELY)
        if fork > start:
            priorities[fork] = Priority.SHARED
        # Walk back from the end in steps as long as allowed. An edit tends to begin at a message, so prefer those.
        preferred = sorted({*boundaries, *priorities})
        checkpoint = _last_checkpoint(len(tokens))
        while checkpoint > start:
            priorities.setdefault(checkpoint, Priority.SPARE)
            earliest = self._earliest_before(checkpoint, len(tokens))
            nearest = preferred[min(bisect_left(preferred, earliest), len(preferred) - 1)]
            checkpoint = nearest if earliest <= nearest < checkpoint else earliest
        priorities = dict.fromkeys(self._unmarked_prefixes, Priority.SPARE) | priorities
        priorities.pop(0, None)
        self.priorities: Final = dict(sorted(priorities.items()))

    def is_likely(self, checkpoint: int) -> bool:
        """Returns whether a later request is expected to resume from this checkpoint."""
        return self.priorities.get(checkpoint, Priority.SPARE) > Priority.SPARE

    def is_dropped(self, checkpoint: int) -> bool:
        """Returns whether this checkpoint lies after reasoning that the next turn is expected to drop."""
        return self._drops_answer and checkpoint > self._lasting

    def redundant(self, checkpoints: Sequence[int], removable: Container[int], num_tokens: int) -> list[int]:
        """Returns those of `removable` that the sequence can do without. `checkpoints` are all that it has, sorted."""
        # An edit of the last message resumes from where this request did.
        kept = {self._start, *self._unmarked_prefixes}
        redundant, before = [], 0
        for checkpoint, after in pairwise(checkpoints):
            if (
                checkpoint in removable
                and checkpoint not in kept
                and before >= self._earliest_before(after, num_tokens)
            ):
                redundant.append(checkpoint)
            else:
                before = checkpoint
        return redundant

    def _earliest_before(self, checkpoint: int, num_tokens: int) -> int:
        """Returns how far back the checkpoint before this one may lie, in a sequence of `num_tokens` tokens.

        The worst edit is in the page just before `checkpoint`. It may recompute as many pages before that page as there
        are after it.
        """
        last = self._lasting if checkpoint <= self._lasting else _last_checkpoint(num_tokens)
        earliest = checkpoint - 1 - (last - checkpoint)
        return earliest if checkpoint <= self._lasting else max(earliest, self._lasting)


def _last_checkpoint(num_tokens: int) -> int:
    """Returns the last checkpoint from which a prompt of this length can resume. Its last token is always computed."""
    return (num_tokens - 1) // PAGE_TOKENS


def _first_reasoning(prompt: list[int], markers: ChatMarkers) -> int:
    """Returns the position at which the prompt's first reasoning begins, or 0 if it has none.

    Many templates keep reasoning during a run of tool calls, and drop all of it at the user's next message. The next
    prompt then diverges here. An empty pair of markers is what some of them leave behind, so it does not count.
    """
    for index, token in enumerate(prompt):
        if token in markers.reasoning and prompt[index + 1 : index + 2] != [markers.reasoning[token]]:
            return index
    return 0
