"""A request's validated sampling parameters, stop conditions and logprob options."""

import struct
from array import array
from collections.abc import Iterable
from itertools import starmap
from typing import Final, Protocol, Self

from msgspec import Struct

_TOP_ENTRY: Final = struct.Struct("<id")  # a token and its logprob


class NgramBan(Struct, frozen=True, gc=False):
    """Bans any token that would repeat an n-gram of `size` tokens found in the last `window` tokens.

    Those last tokens may include prompt tokens. The ban is lifted where it would leave no token to sample.
    """

    size: int
    window: int
    exempt: frozenset[int]  # the tokens that are never banned
    vocab_size: int


class Sampler(Struct, frozen=True, gc=False):
    """The parameters with which a backend turns logits into a token. This class itself samples nothing.

    The parameters are always applied in this order: repetition, frequency and presence penalties; `logit_bias`; bans
    and masks; temperature; top-k; top-p over what top-k left; min-p. Logprobs are read after temperature and before
    top-k, top-p and min-p. Equal logits rank by token id. The randomness is a function of (`seed`, `sample_index`, the
    absolute position of the sampled token) and of nothing else.
    """

    temperature: float = 0.0  # 0 is greedy, with logprobs at temperature 1
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**63)
    sample_index: int = 0  # this sample's index among the `n` samples of its prompt
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # pairs of a token and its bias, with no token repeated
    ngram_ban: NgramBan | None = None  # the n-gram ban, which the scheduler turns into `LogitEdits.banned`

    @property
    def penalizes(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1.0, 0.0, 0.0)


class StopRule(Struct, frozen=True, gc=False):
    """A request's stop conditions. None of them applies before `min_new_tokens`."""

    max_new_tokens: int  # the output limit; with 0, only the prompt is computed
    min_new_tokens: int = 0
    token_ids: frozenset[int] = frozenset()  # the stop tokens, including the model's EOS ids unless it ignores them
    strings: tuple[str, ...] = ()
    regexes: tuple[str, ...] = ()
    skip_special_tokens: bool = True  # whether special tokens are left out of the text that the patterns see
    shown_tokens: frozenset[int] = frozenset()  # special tokens that are never skipped, because a parser reads them


class StopMatch(Struct, frozen=True, gc=False):
    """A stop string or regex found at characters `start` to `end` of the output text."""

    pattern: str
    start: int
    end: int


class StopMatcher(Protocol):
    """Looks for stop strings and stop regexes in one request's output.

    The `text` package implements this protocol, and `Scheduler.commit` feeds it each new token.
    """

    def feed(self, token: int) -> StopMatch | None:
        """Consumes the next output token. Returns the first match that the token completes, if any."""


class LogprobOptions(Struct, frozen=True, gc=False):
    top: int = 0  # how many of the likeliest tokens to list
    token_ids: tuple[int, ...] = ()  # tokens whose logprobs are returned at every position
    # The position after which prompt logprobs are returned, or None for no prompt logprobs.
    prompt_start: int | None = None


class TokenLogprob(Struct, frozen=True, array_like=True, gc=False):
    """One position's logprobs. All are finite: an impossible token gets the lowest float32.

    The two lists, `top` and `asked`, are stored as packed bytes. One API call may produce millions of entries, and
    Python objects would take ten times the memory.
    """

    token: int
    logprob: float
    packed_top: bytes = b""  # the bytes behind `top`
    packed_asked: bytes = b""  # the bytes behind `asked`

    def __post_init__(self) -> None:
        if len(self.packed_top) % _TOP_ENTRY.size or len(self.packed_asked) % 8:
            raise ValueError("the packed logprobs are cut short")

    @classmethod
    def packed(cls, token: int, logprob: float, top: Iterable[tuple[int, float]], asked: Iterable[float]) -> Self:
        return cls(token, logprob, b"".join(starmap(_TOP_ENTRY.pack, top)), array("d", asked).tobytes())

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        """The likeliest tokens with their logprobs, likeliest first and without impossible ones."""
        return tuple(_TOP_ENTRY.iter_unpack(self.packed_top))

    @property
    def asked(self) -> tuple[float, ...]:
        """The logprobs of `LogprobOptions.token_ids`, in that order."""
        return tuple(array("d", self.packed_asked))
