"""`argparse`, for the commands whose flags are all known."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from headrace.core.errors import HeadraceError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise HeadraceError(f"{message}. Try `{self.prog} --help`.")


def within(kind: type[int] | type[float], lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= (value := kind(text)) <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest:,} to {highest:,}")
        return value

    number.__name__ = kind.__name__  # for argparse's message
    return number


def text(word: str) -> str:
    """Python hands over an argument's undecodable bytes as lone surrogates, which no JSON can hold."""
    try:
        word.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("must be UTF-8 text") from None
    return word
