"""Rotary position embeddings: each `rope_type`, with its parameters and the frequencies that they give."""

import math
from typing import Annotated, Any, Final

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import convert, without_nulls

Frequencies = NDArray[np.floating[Any]]
Factor = Annotated[float, Meta(gt=0, le=1e30)]


class Rope(Struct, frozen=True, kw_only=True):
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)] = 10_000.0
    max_position_embeddings: Positive
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def scale(self) -> float:
        """Multiplies the rotated queries and keys."""
        return 1.0

    @property
    def sharpening(self) -> float:
        """Multiplies whole scores, in a family where only a part of each head turns."""
        return 1.0

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        turning = int(head_size * self.partial_rotary_factor)
        exponents = np.arange(0, turning, 2, dtype=np.float32) / turning
        return self._stretch(1 / np.float32(self.rope_theta) ** exponents).astype(np.float32)

    def _stretch(self, plain: Frequencies) -> Frequencies:
        return plain


class LinearRope(Rope, frozen=True, kw_only=True):
    factor: Factor
    stretched: bool = False  # `max_position_embeddings` counts the stretch already

    @property
    def context_length(self) -> int:
        return int(self.max_position_embeddings * (1 if self.stretched else max(self.factor, 1)))

    def _stretch(self, plain: Frequencies) -> Frequencies:
        return plain / self.factor


class _Llama3(Rope, frozen=True, kw_only=True):
    """Slows the pairs that turn few times in the original context, keeps the fast ones, and blends between."""

    factor: Factor
    low_freq_factor: Factor
    high_freq_factor: Factor
    original_max_position_embeddings: Positive

    def _stretch(self, plain: Frequencies) -> Frequencies:
        turns = plain * (self.original_max_position_embeddings / math.tau)
        kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        return plain * kept + plain / self.factor * (1 - kept)


class _Yarn(Rope, frozen=True, kw_only=True):
    """Blends by the pair's index rather than by its turns, and sharpens attention to make up for the stretch."""

    original_max_position_embeddings: Positive
    factor: Factor | None = None
    attention_factor: Factor | None = None
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    mscale: Annotated[float, Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, Meta(ge=0)] = 0.0
    truncate: bool = True

    @property
    def _factor(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def context_length(self) -> int:
        return max(self.max_position_embeddings, int(self.original_max_position_embeddings * self._factor))

    @property
    def scale(self) -> float:
        growth = 0.1 * math.log(max(self._factor, 1))
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    @property
    def sharpening(self) -> float:
        return (1 + 0.1 * math.log(max(self._factor, 1)) * self.mscale_all_dim) ** 2

    def _stretch(self, plain: Frequencies) -> Frequencies:
        pairs = len(plain)
        first, last = (
            pairs * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        slowed = _ramp(np.arange(pairs, dtype=np.float32), max(first, 0), min(last, 2 * pairs - 1))
        return plain * (1 - slowed) + plain / self._factor * slowed


class _Divided(Rope, frozen=True, kw_only=True):
    """A divisor for each pair, which is how a GGUF file records Llama 3's scaling."""

    divisors: tuple[Factor, ...]

    def _stretch(self, plain: Frequencies) -> Frequencies:
        return _divided(plain, self.divisors, "rope_freqs")


class LongRope(Rope, frozen=True, kw_only=True):
    """Two sets of divisors: the short ones for a text within the original length, and the long ones for all of a
    longer text. Its frequencies have a row for each."""

    original_max_position_embeddings: Annotated[int, Meta(ge=2)]
    short_factor: tuple[Factor, ...]
    long_factor: tuple[Factor, ...]
    factor: Factor | None = None
    attention_factor: Factor | None = None
    short_mscale: None = None
    long_mscale: None = None

    @property
    def scale(self) -> float:
        original = self.original_max_position_embeddings
        factor = self.factor or self.max_position_embeddings / original
        return self.attention_factor or math.sqrt(1 + math.log(max(factor, 1), original))

    def _stretch(self, plain: Frequencies) -> Frequencies:
        short = _divided(plain, self.short_factor, "short_factor")
        return np.stack([short, _divided(plain, self.long_factor, "long_factor")])


def _divided(plain: Frequencies, divisors: tuple[float, ...], name: str) -> Frequencies:
    if len(divisors) != len(plain):
        raise LaunchError(f"{name} has {len(divisors)} values, but a head has {len(plain)} pairs")
    return np.asarray(plain / np.array(divisors), np.float32)


def _ramp(values: Frequencies, start: float, end: float) -> Frequencies:
    return np.clip((values - start) / (end - start or 1e-3), 0, 1)


_KINDS: Final[dict[str, type[Rope]]] = {
    "default": Rope,
    "linear": LinearRope,
    "llama3": _Llama3,
    "yarn": _Yarn,
    "longrope": LongRope,
    "mrope": Rope,
    "rope_freqs": _Divided,
}


def read_rope(scaling: dict[str, Any], max_positions: int) -> Rope:
    scaling = without_nulls(scaling)
    kind = str(scaling.get("rope_type", scaling.get("type", "default")))
    if kind not in _KINDS:
        raise LaunchError(f"rope type {kind!r} is not supported (supported: {', '.join(_KINDS)})")
    if any(isinstance(value, dict) for value in scaling.values()):
        raise LaunchError("rope parameters by layer type are not supported")
    lengths = {"max_position_embeddings": max_positions, "original_max_position_embeddings": max_positions}
    return convert(lengths | scaling, _KINDS[kind], f"{kind} rope")
