"""Tokenizes a long text only until it is clear that the text does not fit the context.

Tokenizing all of a very long text could take a gigabyte of memory.
"""

from collections.abc import Callable, Sized
from typing import Final, TypeVar

from headrace.core.errors import Field
from headrace.service.protocol.limits import too_long

Tokens = TypeVar("Tokens", bound=Sized)

_TYPICAL_CHARS_PER_TOKEN: Final = 6
# Cutting a text short can change how its end is tokenized. At most this many tokens are affected.
_CUT_TOKENS: Final = 256


def encode_enough(encode: Callable[[str], Tokens], text: str, max_tokens: int, truncate: bool, field: str) -> Tokens:
    """Encodes ever longer prefixes of `text`, and returns the tokens of the whole text if it gets that far.

    If a prefix is already too long, this raises. With `truncate`, it returns that prefix's tokens instead.
    """
    chars = (max_tokens + _CUT_TOKENS) * _TYPICAL_CHARS_PER_TOKEN
    while True:
        tokens = encode(text[:chars])
        is_over = len(tokens) > max_tokens + _CUT_TOKENS
        if chars >= len(text) or (is_over and truncate):
            return tokens
        if is_over:
            raise too_long(max_tokens, Field(field), f" has more than {len(tokens) - _CUT_TOKENS} tokens")
        chars *= 2
