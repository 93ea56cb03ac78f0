"""A block while it is being filled."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.core.sampling import TokenLogprob
from headrace.features.diffusion.algorithms import Algorithm


class BlockToken(NamedTuple):
    """What a place holds, as of the pass that wrote it."""

    draw: TokenLogprob
    version: str


class BlockState:
    """The block begins with `given`, the end of a prompt. That is never drawn, though it may hold the mask token."""

    def __init__(self, algorithm: Algorithm, mask: int, given: list[int], size: int) -> None:
        self.tokens = given + [mask] * (size - len(given))
        self.is_finished = False
        self.has_changed = True  # since the last pass, whose KV is then not that of `tokens`
        self._algorithm = algorithm
        self._places = range(len(given), size)
        self._strokes: dict[int, BlockToken] = {}
        self._passes_without_masks = 0

    def open_places(self) -> list[int]:
        """Those that the next pass draws."""
        return [place for place in self._places if self._algorithm.revises or place not in self._strokes]

    def paint(self, drawn: Sequence[TokenLogprob], version: str) -> None:
        """Take a pass's draws, one for each of the open places."""
        algorithm, draws = self._algorithm, dict(zip(self.open_places(), drawn, strict=True))
        masked = {place: draw for place, draw in draws.items() if place not in self._strokes}
        other = {
            place: draw for place, draw in draws.items() if place not in masked and draw.token != self.tokens[place]
        }
        kept = algorithm.fills(masked) + algorithm.revisions(other)
        for place in kept:
            self.tokens[place], self._strokes[place] = draws[place].token, BlockToken(draws[place], version)
        self.has_changed = bool(kept)
        self._passes_without_masks += not masked
        is_full = len(self._strokes) == len(self._places)
        self.is_finished = is_full and (not kept or self._passes_without_masks >= algorithm.passes_without_masks)

    def strokes(self) -> Iterator[BlockToken]:
        """Of a finished block, in order."""
        return (self._strokes[place] for place in self._places)
