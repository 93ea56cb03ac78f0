"""Rotary position embeddings (RoPE): each `rope_type`, with its parameters and its inverse frequencies."""

import math
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.formats.checkpoint_json import convert, without_nulls

InvFreq = NDArray[np.floating[Any]]
Factor = Annotated[float, Meta(gt=0, le=1e30)]


class Rope(Struct, frozen=True, kw_only=True):
    """Plain RoPE, and the base class of the scaled kinds, which override `_rescale` to change the frequencies."""

    rope_theta: Annotated[float, Meta(gt=1, le=1e30)] = 10_000.0
    max_position_embeddings: Positive
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def attention_scaling(self) -> float:
        """The factor on cos and sin, and so on the rotated queries and keys."""
        return 1.0

    @property
    def softmax_scale_factor(self) -> float:
        """An extra factor on attention scores, for DeepSeek's MLA, where RoPE covers only part of a head."""
        return 1.0

    def inv_freq(self, head_dim: int) -> NDArray[np.float32]:
        """Returns the radians per position of each rotary pair: [rotary_dim / 2]."""
        rotary_dim = int(head_dim * self.partial_rotary_factor)
        exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / rotary_dim
        return self._rescale(1 / np.float32(self.rope_theta) ** exponents).astype(np.float32)

    def _rescale(self, inv_freq: InvFreq) -> InvFreq:
        return inv_freq


class _NoRope(Rope, frozen=True, kw_only=True):
    """No position embedding (NoPE): a single pair, whose frequency is zero."""

    def inv_freq(self, head_dim: int) -> NDArray[np.float32]:
        return np.zeros(1, np.float32)


NO_ROPE: Final[Rope] = _NoRope(max_position_embeddings=1)  # what `layer_rope` returns for a layer without RoPE


class LinearRope(Rope, frozen=True, kw_only=True):
    factor: Factor
    includes_factor: bool = False  # whether `max_position_embeddings` already includes `factor`

    @property
    def context_length(self) -> int:
        return int(self.max_position_embeddings * (1 if self.includes_factor else max(self.factor, 1)))

    def _rescale(self, inv_freq: InvFreq) -> InvFreq:
        return inv_freq / self.factor


class ProportionalRope(Rope, frozen=True, kw_only=True):
    """Gemma 4's RoPE. It has the pairs and frequencies of a whole head, but rotates only the fastest of those pairs."""

    factor: Factor = 1.0

    def inv_freq(self, head_dim: int) -> NDArray[np.float32]:
        inv_freq = Rope(rope_theta=self.rope_theta, max_position_embeddings=1).inv_freq(head_dim)
        inv_freq[int(self.partial_rotary_factor * head_dim // 2) :] = 0
        return inv_freq / np.float32(self.factor)


class _Llama3Rope(Rope, frozen=True, kw_only=True):
    """Llama 3's scaling: divides the low frequencies by `factor`, keeps the high ones, and blends those in between."""

    factor: Factor
    low_freq_factor: Factor
    high_freq_factor: Factor
    original_max_position_embeddings: Positive

    def _rescale(self, inv_freq: InvFreq) -> InvFreq:
        rotations = inv_freq * (self.original_max_position_embeddings / math.tau)
        smooth = _linear_ramp(rotations, self.low_freq_factor, self.high_freq_factor)
        return inv_freq * smooth + inv_freq / self.factor * (1 - smooth)


class _YarnRope(Rope, frozen=True, kw_only=True):
    """YaRN: slows the low frequencies to stretch the context, and scales attention up to compensate."""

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
    def attention_scaling(self) -> float:
        growth = 0.1 * math.log(max(self._factor, 1))
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    @property
    def softmax_scale_factor(self) -> float:
        return (1 + 0.1 * math.log(max(self._factor, 1)) * self.mscale_all_dim) ** 2

    def _rescale(self, inv_freq: InvFreq) -> InvFreq:
        """Blends each frequency with its value divided by `factor`.

        A pair that rotates more than `beta_fast` times over the original context is unchanged, and one that rotates
        fewer than `beta_slow` times is fully divided. `low` and `high` are the indexes of those two pairs.
        """
        num_pairs = len(inv_freq)
        low, high = (
            num_pairs * math.log(self.original_max_position_embeddings / (rotations * math.tau), self.rope_theta)
            for rotations in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        interpolation = _linear_ramp(np.arange(num_pairs, dtype=np.float32), max(low, 0), min(high, 2 * num_pairs - 1))
        return inv_freq * (1 - interpolation) + inv_freq / self._factor * interpolation


class _GgufRope(Rope, frozen=True, kw_only=True):
    """One divisor for each frequency, which is how a GGUF file stores Llama 3's scaling."""

    divisors: tuple[Factor, ...]

    def _rescale(self, inv_freq: InvFreq) -> InvFreq:
        return _divide(inv_freq, self.divisors, "rope_freqs")


class LongRope(Rope, frozen=True, kw_only=True):
    """LongRoPE, which divides each frequency by a factor that depends on the length of the sequence.

    A sequence of up to `original_max_position_embeddings` tokens uses `short_factor`. A longer sequence uses
    `long_factor`, even for its first positions. `inv_freq` therefore returns [2, rotary_dim / 2], with the short
    frequencies first.
    """

    original_max_position_embeddings: Annotated[int, Meta(ge=2)]
    short_factor: tuple[Factor, ...]
    long_factor: tuple[Factor, ...]
    factor: Factor | None = None
    attention_factor: Factor | None = None
    short_mscale: None = None
    long_mscale: None = None

    @property
    def attention_scaling(self) -> float:
        original = self.original_max_position_embeddings
        factor = self.factor or self.max_position_embeddings / original
        return self.attention_factor or math.sqrt(1 + math.log(max(factor, 1), original))

    def _rescale(self, inv_freq: InvFreq) -> InvFreq:
        short = _divide(inv_freq, self.short_factor, "short_factor")
        return np.stack([short, _divide(inv_freq, self.long_factor, "long_factor")])


def _divide(inv_freq: InvFreq, divisors: tuple[float, ...], name: str) -> InvFreq:
    if len(divisors) != len(inv_freq):
        raise LaunchError(f"{name} has {len(divisors)} values, but a head has {len(inv_freq)} pairs")
    return np.asarray(inv_freq / np.array(divisors), np.float32)


def _linear_ramp(values: InvFreq, start: float, end: float) -> InvFreq:
    return np.clip((values - start) / (end - start or 1e-3), 0, 1)


_ROPE_TYPES: Final[dict[str, type[Rope]]] = {
    "default": Rope,
    "linear": LinearRope,
    "llama3": _Llama3Rope,
    "proportional": ProportionalRope,
    "yarn": _YarnRope,
    "longrope": LongRope,
    "mrope": Rope,
    "rope_freqs": _GgufRope,
}


class _InterleavedMrope(Struct, frozen=True):
    mrope_section: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=3, max_length=3)] | None = None
    mrope_interleaved: Literal[True] = True


def interleaved_mrope_axes(
    scaling: dict[str, Any], num_pairs: int, default_sections: tuple[int, int, int]
) -> NDArray[np.int32]:
    """Returns the position axis (0 time, 1 height, 2 width) of each rotary pair, for interleaved M-RoPE.

    The pairs take the three axes in turn, so that each axis gets both high and low frequencies. Once height or width
    has as many pairs as its entry in `mrope_section`, its turns go to time.
    """
    sections = convert(scaling, _InterleavedMrope, "rope_scaling").mrope_section or default_sections
    return np.array([pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(num_pairs)], np.int32)


def read_rope(scaling: dict[str, Any], max_positions: int) -> Rope:
    scaling = without_nulls(scaling)
    rope_type = str(scaling.get("rope_type", scaling.get("type", "default")))
    if rope_type not in _ROPE_TYPES:
        raise LaunchError(f"rope type {rope_type!r} is not supported (supported: {', '.join(_ROPE_TYPES)})")
    if any(isinstance(value, dict) for value in scaling.values()):
        raise LaunchError("rope parameters by layer type are not supported")
    lengths = {"max_position_embeddings": max_positions, "original_max_position_embeddings": max_positions}
    return convert(lengths | scaling, _ROPE_TYPES[rope_type], f"{rope_type} rope")
