"""The state of a diffusion block, the run of positions that a diffusion model generates together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.core.sampling import TokenLogprob
from headrace.features.diffusion.algorithms import Algorithm


class BlockToken(NamedTuple):
    """A position's token, and the weight version of the step that wrote it."""

    sample: TokenLogprob
    version: str


class BlockState:
    """Tracks which positions of a block are unmasked, and decides when the block is finished.

    A block starts with `given`, the tail of the prompt, which is never sampled even if it holds the mask token. The
    block is finished once every position is unmasked, and either a step changes nothing or the algorithm's edit steps
    are used up.
    """

    def __init__(self, algorithm: Algorithm, mask: int, given: list[int], size: int) -> None:
        self.tokens = given + [mask] * (size - len(given))
        self.is_finished = False
        # Whether the last step changed `tokens`. If so, the KV that the step wrote is for tokens that are now outdated.
        self.has_changed = True
        self._algorithm = algorithm
        self._positions = range(len(given), size)
        self._unmasked: dict[int, BlockToken] = {}
        self._edit_steps = 0

    def open_positions(self) -> list[int]:
        """Returns the positions that the next denoising step samples."""
        return [
            position for position in self._positions if self._algorithm.edits_tokens or position not in self._unmasked
        ]

    def apply_step(self, samples: Sequence[TokenLogprob], version: str) -> None:
        """Applies a denoising step's samples, one for each of `open_positions`."""
        algorithm, sampled = self._algorithm, dict(zip(self.open_positions(), samples, strict=True))
        masked = {position: sample for position, sample in sampled.items() if position not in self._unmasked}
        edit_candidates = {
            position: sample
            for position, sample in sampled.items()
            if position not in masked and sample.token != self.tokens[position]
        }
        kept = algorithm.to_unmask(masked) + algorithm.to_edit(edit_candidates)
        for position in kept:
            self.tokens[position] = sampled[position].token
            self._unmasked[position] = BlockToken(sampled[position], version)
        self.has_changed = bool(kept)
        if not masked:
            self._edit_steps += 1
        is_full = len(self._unmasked) == len(self._positions)
        self.is_finished = is_full and (not kept or self._edit_steps >= algorithm.max_edit_steps)

    def generated_tokens(self) -> Iterator[BlockToken]:
        """Returns the generated tokens of a finished block, in order."""
        return (self._unmasked[position] for position in self._positions)
