"""Compares rendered prompts without cutting a marker, such as `<|im_end|>`, or a word in two."""

import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Final

# A marker has none of the private-use characters that `call_inference.py` puts in the place of names and values.
_INSIDE: Final = r"[^\s<>\ue000-\ue00f]{1,64}"
MARKER: Final = re.compile(rf"<{_INSIDE}>|\[/?[A-Za-z][\w :-]{{0,63}}\]|[◁«⟦【⟨]{_INSIDE}?[▷»⟧】⟩]")
_ATOM: Final = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Splits text into markers, words and single characters."""
    return _ATOM.findall(text)


def common_prefix(first: str, second: str) -> str:
    return "".join(_while_equal(atoms(first), atoms(second)))


def spaced_prefix(first: str, second: str) -> str:
    """Returns the start of `second` that is also the start of `first`, apart from differences in whitespace."""
    wanted = (atom for atom in atoms(first) if not atom.isspace())
    first_end = second_end = 0
    for atom, found in zip(wanted, (each for each in _ATOM.finditer(second) if not each[0].isspace()), strict=False):
        if atom != found[0]:
            break
        first_end, second_end = first.index(atom, first_end) + len(atom), found.end()
    return second[:second_end] + common_prefix(first[first_end:], second[second_end:])


def common_suffix(first: str, second: str) -> str:
    return "".join(reversed(_while_equal(reversed(atoms(first)), reversed(atoms(second)))))


def closing_markers(marker: str) -> list[str]:
    """Returns the usual ways to close an opening marker: `</a>` for `<a>`, and `<|/a|>` or `<|end_a|>` for others."""
    bracket = 2 if marker[1] == "|" else 1
    closers = [f"{marker[:bracket]}/{marker[bracket:]}", f"{marker[0]}/{marker[1:]}"]
    for word, opposite in (("start", "end"), ("begin", "end"), ("START", "END"), ("BEGIN", "END")):
        if word in marker:
            closers.append(marker.replace(word, opposite))
    return closers


def without_leading(text: str, markers: Iterable[str]) -> str:
    """Removes each of the markers in turn, with the whitespace before it, if the text then starts with it."""
    for marker in map(str.strip, markers):
        if marker and text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text


def _while_equal(first: Iterable[str], second: Iterable[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
