"""The draft model's side of each request: how far it has read, and how well it has guessed."""

from bisect import bisect_right
from collections.abc import Hashable
from typing import Final

from headrace.core.step import PAGE_TOKENS, DraftSlots, pages_for
from headrace.features.speculative.acceptance_rates import HitRates

# Guesses are of one kind if the draft model is about as sure of them. The last kind is of one not yet drawn.
_SURENESS: Final = (0.2, 0.35, 0.5, 0.7, 0.9)
PRIORS: Final = (0.25, 0.4, 0.55, 0.7, 0.85, 0.97, 0.65)
_UNDRAWN: Final = len(PRIORS) - 1


class Reader:
    """The draft model's pool has the served model's page numbers, so it needs no allocator.

    `prefixes` says what each whole page there was computed for. A prefix hit is then a hit for both models.
    """

    def __init__(self, opening: DraftSlots, prefixes: dict[int, int], rates: HitRates) -> None:
        self.gave_up = False
        self.computed = 0
        self._prefixes = prefixes
        self._rates = rates
        self._known = len(opening.tokens)
        self._drawn: list[tuple[int, int]] = []  # in this step: each token and its kind
        self._prefix: Hashable = opening.scope  # stands for the noted pages
        self._noted = 0
        for page in opening.scheduled_req.page_tables[0][: opening.scheduled_req.start // PAGE_TOKENS]:
            if prefixes.get(page) != self._with_next_page(opening):
                break
            self.computed += PAGE_TOKENS
            self._note(opening)

    @property
    def next_chance(self) -> float:
        return self._rates[_UNDRAWN]

    def follow(self, opening: DraftSlots) -> None:
        """Score the last step's guesses, and forget the KV of the wrong ones."""
        right = 0
        for (guess, kind), token in zip(self._drawn, opening.tokens[self._known :], strict=False):
            self._rates.record(kind, guess == token)
            self._rates.record(_UNDRAWN, guess == token)
            if guess != token:
                break
            right += 1
        if not self._drawn:
            self._rates.record(_UNDRAWN, None)
        self.computed = min(self.computed, self._known + right, len(opening.tokens) - 1)
        self._drawn, self._known = [], len(opening.tokens)
        self._note(opening)

    def read(self, opening: DraftSlots, count: int) -> None:
        """The draft model is about to compute `count` more tokens."""
        start, self.computed = self.computed, self.computed + count
        for page in opening.scheduled_req.page_tables[0][start // PAGE_TOKENS : pages_for(self.computed)]:
            self._prefixes.pop(page, None)

    def drew(self, token: int, probability: float) -> float:
        """The chance that the served model draws it too."""
        kind = bisect_right(_SURENESS, probability)
        self._drawn.append((token, kind))
        return self._rates[kind]

    def _note(self, opening: DraftSlots) -> None:
        while self._noted < self.computed // PAGE_TOKENS and not self.gave_up:
            self._prefix = self._prefixes[opening.scheduled_req.page_tables[0][self._noted]] = self._with_next_page(
                opening
            )
            self._noted += 1

    def _with_next_page(self, opening: DraftSlots) -> int:
        start = self._noted * PAGE_TOKENS
        return hash((self._prefix, *opening.tokens[start : start + PAGE_TOKENS]))
