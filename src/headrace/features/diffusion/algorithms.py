"""Which of a pass's draws are kept. The names and defaults are those of SGLang's `--dllm-algorithm-config`."""

import math
from collections.abc import Mapping
from typing import Annotated, Final

from msgspec import Meta, Struct

from headrace.core.sampling import TokenLogprob

Probability = Annotated[float, Meta(ge=0, le=1)]
Draws = Mapping[int, TokenLogprob]  # by place in the block, rising


class Algorithm(Struct, frozen=True, kw_only=True):
    """Each pass fills a mask at least, and few follow the last mask, so every block ends."""

    threshold: Probability

    @property
    def revises(self) -> bool:
        """Whether filled places are drawn again."""
        return False

    @property
    def passes_without_masks(self) -> int:
        return 0

    @property
    def repeat_penalty(self) -> float:
        """Comes off the logit of the token that stands just before a place, in the same block."""
        return 0.0

    def fills(self, draws: Draws) -> list[int]:
        """Of the masked places: those above the threshold, or else the first of the surest."""
        sure = _above(draws, self.threshold)
        return sure if sure or not draws else [max(draws, key=lambda place: draws[place].logprob)]

    def revisions(self, draws: Draws) -> list[int]:
        """Of the filled places that have drawn another token."""
        return []


class LowConfidence(Algorithm, frozen=True, kw_only=True):
    threshold: Probability = 0.95


class JointThreshold(Algorithm, frozen=True, kw_only=True):
    threshold: Probability = 0.5
    edit_threshold: Probability = 0.0
    max_post_edit_steps: Annotated[int, Meta(ge=0, le=1024)] = 16
    penalty_lambda: Annotated[float, Meta(ge=0, le=1e6)] = 0.0

    @property
    def revises(self) -> bool:
        return True

    @property
    def passes_without_masks(self) -> int:
        return self.max_post_edit_steps

    @property
    def repeat_penalty(self) -> float:
        return self.penalty_lambda

    def revisions(self, draws: Draws) -> list[int]:
        return _above(draws, self.edit_threshold)


ALGORITHMS: Final[dict[str, type[Algorithm]]] = {kind.__name__: kind for kind in (LowConfidence, JointThreshold)}


def _above(draws: Draws, probability: float) -> list[int]:
    floor = math.log(probability) if probability else -math.inf
    return [place for place, draw in draws.items() if draw.logprob > floor]
