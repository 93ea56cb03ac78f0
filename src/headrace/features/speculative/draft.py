"""One request's guesses for one step."""

from contextlib import suppress
from typing import Final

from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.step import DraftSlots, DraftToken, LogitEdits
from headrace.scheduler.scheduled_requests import edits_after


class Draft:
    """Walks the request's grammar along the guesses, until `close` takes it back."""

    def __init__(self, opening: DraftSlots) -> None:
        self.opening: Final = opening
        self.tokens: list[int] = []
        self.reaches: list[float] = []  # for each guess, the chance that it and all before it are right
        self.room = opening.room  # for more
        self.edits: LogitEdits | None = opening.scheduled_req.edits  # for the draw after the guesses
        self._guesses: list[DraftToken] = []
        self._allowed = self.edits.allowed if self.edits else None
        self._advanced = 0

    @property
    def reach(self) -> float:
        return self.reaches[-1] if self.reaches else 1.0

    @property
    def begun(self) -> bool:
        """Only then does it need `close`."""
        return bool(self.tokens or self._advanced)

    def add(self, token: int, chance: float) -> None:
        """A token that nothing can follow ends the draft instead: the draw before it will give it anyway."""
        if token in self.opening.spec.stop.token_ids or token >= FIRST_PSEUDO_TOKEN or not self._grammar_goes_on(token):
            self.room = 0
            return
        self.room -= 1
        self.reaches.append(self.reach * chance)
        self.tokens.append(token)
        if self.edits:
            self.edits = edits_after(self.opening.spec, self.opening.tokens, self.tokens, self._allowed)
        self._guesses.append(DraftToken(token, self.edits))

    def close(self, length: int) -> None:
        """Put the first `length` guesses into the step."""
        self.opening.scheduled_req.draft_tokens = self._guesses[:length]
        if self.opening.constraint and self._advanced:
            self.opening.constraint.roll_back(self._advanced)

    def _grammar_goes_on(self, token: int) -> bool:
        if (constraint := self.opening.constraint) is None:
            return True
        if self._allowed is not None and not self._allowed[token // 8] >> token % 8 & 1:
            return False
        with suppress(Exception):  # if the answer really comes this way, its own commit meets the fault
            ended = constraint.advance(token)
            self._advanced += 1
            if not ended:
                self._allowed = constraint.mask()
                return True
        return False
