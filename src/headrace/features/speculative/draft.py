"""One request's draft tokens for one step."""

from contextlib import suppress
from typing import Final

from headrace.core.constraint import mask_allows
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.step import DraftRequest, DraftToken, LogitEdits
from headrace.scheduler.scheduled_requests import edits_after


class Draft:
    """Collects the tokens that a drafter proposes for one request.

    Each token comes with the logit edits for the position after it, so `add` advances the request's grammar. `commit`
    puts the tokens that are worth verifying into the step, and rolls the grammar back.
    """

    def __init__(self, request: DraftRequest) -> None:
        self.request: Final = request
        self.token_ids: list[int] = []
        self.accept_probs: list[float] = []  # the probability that each token and all before it are accepted
        self.remaining = request.max_draft_tokens  # how many more tokens may be added
        # The grammar mask, banned tokens and penalty history for the position after the last draft token.
        self.edits: LogitEdits | None = request.scheduled_req.edits
        self._tokens_with_edits: list[DraftToken] = []
        self._allowed = self.edits.allowed if self.edits else None
        self._advanced = 0  # the number of tokens by which the grammar has been advanced

    @property
    def accept_prob(self) -> float:
        return self.accept_probs[-1] if self.accept_probs else 1.0

    @property
    def needs_commit(self) -> bool:
        """Whether the draft has tokens or has advanced the grammar, and so needs `commit`."""
        return bool(self.token_ids or self._advanced)

    def add(self, token: int, conditional_prob: float) -> None:
        """Appends a token. `conditional_prob` is the probability that it is accepted if all earlier ones are.

        A stop token, an image token, or a token that ends or breaks the grammar is not added, and ends the draft.
        Little is lost, because the step samples that position anyway.
        """
        if (
            token in self.request.params.stop.token_ids
            or token >= FIRST_PSEUDO_TOKEN
            or not self._advance_grammar(token)
        ):
            self.remaining = 0
            return
        self.remaining -= 1
        self.accept_probs.append(self.accept_prob * conditional_prob)
        self.token_ids.append(token)
        if self.edits:
            self.edits = edits_after(self.request.params, self.request.tokens, self.token_ids, self._allowed)
        self._tokens_with_edits.append(DraftToken(token, self.edits))

    def commit(self, length: int) -> None:
        """Puts the first `length` draft tokens into the step, and rolls the grammar back."""
        self.request.scheduled_req.draft_tokens = self._tokens_with_edits[:length]
        if self.request.constraint and self._advanced:
            self.request.constraint.roll_back(self._advanced)

    def _advance_grammar(self, token: int) -> bool:
        """Advances the grammar by `token`, and returns whether another token can follow."""
        if (constraint := self.request.constraint) is None:
            return True
        if not mask_allows(self._allowed, token):
            return False
        # A grammar error only ends the draft. If the output really takes this path, the scheduler reports the error.
        with suppress(Exception):
            ended = constraint.advance(token)
            self._advanced += 1
            if not ended:
                self._allowed = constraint.mask()
                return True
        return False
