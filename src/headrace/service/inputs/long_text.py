"""Encodes no more of a long text than it takes to know that it does not fit: all of it could take a gigabyte."""

from collections.abc import Callable, Sized
from typing import Final, TypeVar

from headrace.service.protocol.limits import too_long

Tokens = TypeVar("Tokens", bound=Sized)

_TYPICAL_CHARS_PER_TOKEN: Final = 6
_CUT_TOKENS: Final = 256  # more than cutting a text can change


def encode_enough(encode: Callable[[str], Tokens], text: str, max_tokens: int, truncate: bool, field: str) -> Tokens:
    """Reads ever longer heads. One that is already too long is refused, or with `truncate` stands for the text."""
    chars = (max_tokens + _CUT_TOKENS) * _TYPICAL_CHARS_PER_TOKEN
    while True:
        tokens = encode(text[:chars])
        is_over = len(tokens) > max_tokens + _CUT_TOKENS
        if chars >= len(text) or (is_over and truncate):
            return tokens
        if is_over:
            raise too_long(max_tokens, f"`{field}` has more than {len(tokens) - _CUT_TOKENS} tokens", field)
        chars *= 2
