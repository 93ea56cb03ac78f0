"""One request's draft tokens for one step."""

from contextlib import suppress
from typing import Final

from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.step import DraftSlots, DraftToken, LogitEdits
from headrace.scheduler.scheduled_requests import edits_after


class Draft:
    """Advances the request's grammar along the draft tokens. `close` rolls it back."""

    def __init__(self, slots: DraftSlots) -> None:
        self.slots: Final = slots
        self.tokens: list[int] = []
        self.accept_probs: list[float] = []  # the probability that each token and all before it are accepted
        self.room = slots.max_draft_tokens  # how many more tokens may be added
        # For the position after the last draft token.
        self.edits: LogitEdits | None = slots.scheduled_req.edits
        self._draft_tokens: list[DraftToken] = []
        self._allowed = self.edits.allowed if self.edits else None
        self._advanced = 0

    @property
    def accept_prob(self) -> float:
        return self.accept_probs[-1] if self.accept_probs else 1.0

    @property
    def needs_close(self) -> bool:
        """Whether the draft has tokens or has advanced the grammar, and so needs `close`."""
        return bool(self.tokens or self._advanced)

    def add(self, token: int, chance: float) -> None:
        """Appends a token. One that nothing can follow ends the draft instead, as the step samples it anyway."""
        if token in self.slots.spec.stop.token_ids or token >= FIRST_PSEUDO_TOKEN or not self._grammar_goes_on(token):
            self.room = 0
            return
        self.room -= 1
        self.accept_probs.append(self.accept_prob * chance)
        self.tokens.append(token)
        if self.edits:
            self.edits = edits_after(self.slots.spec, self.slots.tokens, self.tokens, self._allowed)
        self._draft_tokens.append(DraftToken(token, self.edits))

    def close(self, length: int) -> None:
        """Puts the first `length` draft tokens into the step, and rolls the grammar back."""
        self.slots.scheduled_req.draft_tokens = self._draft_tokens[:length]
        if self.slots.constraint and self._advanced:
            self.slots.constraint.roll_back(self._advanced)

    def _grammar_goes_on(self, token: int) -> bool:
        if (constraint := self.slots.constraint) is None:
            return True
        if self._allowed is not None and not self._allowed[token // 8] >> token % 8 & 1:
            return False
        with suppress(Exception):  # if the output really takes this path, its commit reports the error
            ended = constraint.advance(token)
            self._advanced += 1
            if not ended:
                self._allowed = constraint.mask()
                return True
        return False
