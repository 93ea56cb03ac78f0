"""`argparse` helpers for the commands other than `serve`."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from headrace.core.errors import HeadraceError


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `HeadraceError` for a mistake, instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise HeadraceError(f"{message}. Try `{self.prog} --help`.")


def in_range(kind: type[int] | type[float], lowest: float, highest: float) -> Callable[[str], float]:
    """Returns an argparse type that accepts a number from `lowest` to `highest`."""

    def number(text: str) -> float:
        if not lowest <= (value := kind(text)) <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest:,} to {highest:,}")
        return value

    number.__name__ = kind.__name__  # argparse names the type in its "invalid int value" message
    return number


def text_arg(argument: str) -> str:
    """Rejects an argument that is not UTF-8. Python decodes such bytes to lone surrogates, which JSON cannot hold."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("must be UTF-8 text") from None
    return argument
