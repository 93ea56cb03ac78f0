"""Decides which sampled tokens a denoising step keeps. Names and defaults follow SGLang's `--dllm-algorithm-config`.

A diffusion model generates one block of consecutive positions at a time, and every position starts as the mask token. A
denoising step samples a token for each masked position. To unmask a position is to keep its sampled token, and to edit
a position is to replace a token that an earlier step kept.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Final

from msgspec import Meta, Struct

from headrace.core.sampling import TokenLogprob

Probability = Annotated[float, Meta(ge=0, le=1)]
SampledTokens = Mapping[int, TokenLogprob]  # the sampled tokens by position in the block, in ascending order


class Algorithm(Struct, frozen=True, kw_only=True):
    """A dLLM algorithm. Each step unmasks at least one position, and editing is bounded, so every block finishes."""

    threshold: Probability

    @property
    def edits_tokens(self) -> bool:
        """Whether positions that are already unmasked are sampled again."""
        return False

    @property
    def max_edit_steps(self) -> int:
        """The limit on the denoising steps that only edit, after every position of the block has been unmasked."""
        return 0

    @property
    def repeat_penalty(self) -> float:
        """The amount subtracted, at each position, from the logit of the token that precedes it in the same block."""
        return 0.0

    def to_unmask(self, sampled: SampledTokens) -> list[int]:
        """Returns the masked positions to unmask: those above the threshold, or else the most confident one."""
        confident = _above(sampled, self.threshold)
        if confident or not sampled:
            return confident
        return [max(sampled, key=lambda position: sampled[position].logprob)]

    def to_edit(self, sampled: SampledTokens) -> list[int]:
        """Returns the positions to edit, among the unmasked ones that sampled a different token."""
        return []


class LowConfidence(Algorithm, frozen=True, kw_only=True):
    threshold: Probability = 0.95


class JointThreshold(Algorithm, frozen=True, kw_only=True):
    threshold: Probability = 0.5
    edit_threshold: Probability = 0.0
    max_post_edit_steps: Annotated[int, Meta(ge=0, le=1024)] = 16
    penalty_lambda: Annotated[float, Meta(ge=0, le=1e6)] = 0.0

    @property
    def edits_tokens(self) -> bool:
        return True

    @property
    def max_edit_steps(self) -> int:
        return self.max_post_edit_steps

    @property
    def repeat_penalty(self) -> float:
        return self.penalty_lambda

    def to_edit(self, sampled: SampledTokens) -> list[int]:
        return _above(sampled, self.edit_threshold)


ALGORITHMS: Final[dict[str, type[Algorithm]]] = {kind.__name__: kind for kind in (LowConfidence, JointThreshold)}


def _above(sampled: SampledTokens, probability: float) -> list[int]:
    min_logprob = math.log(probability) if probability else -math.inf
    return [position for position, sample in sampled.items() if sample.logprob > min_logprob]
