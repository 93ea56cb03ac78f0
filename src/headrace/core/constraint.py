"""Constrained decoding: a grammar's source, and the matcher that says which tokens may come next."""

from typing import Final, Literal, Protocol

from msgspec import Struct

GrammarKind = Literal["json_schema", "regex", "ebnf", "structural_tag"]

CUSTOM_INPUT: Final = "input"


class Thinking(Struct, frozen=True, gc=False):
    """The reasoning section that may open an answer, between two markers."""

    start: str
    end: str
    begun: bool  # whether the answer starts inside the reasoning section, without the start marker
    budget: int | None = None  # the number of reasoning tokens after which the end marker is forced


class Grammar(Struct, frozen=True, gc=False):
    """The source of a constraint. `kind` is also the name of the request field that carried it."""

    kind: GrammarKind | Literal["tools", "thinking_budget"]
    text: str  # the grammar's source; empty for a `thinking_budget`, which leaves the answer itself free
    thinking: Thinking | None = None  # the reasoning section, to which the grammar does not apply
    # Marker strings, such as a message header. If there are any, the constrained text must start with one of them, and
    # `text` describes what follows that marker.
    leads: tuple[str, ...] = ()
    tails: tuple[str, ...] = ()  # the markers that may follow the constrained text, in this order


class InputGrammar(Struct, frozen=True, gc=False):
    """The grammar of a custom tool's input. The model sees such a tool as a function of one string, `CUSTOM_INPUT`."""

    syntax: Literal["lark", "regex"]
    definition: str


class Constraint(Protocol):
    """One request's grammar matcher. The `text` package builds it, and the scheduler advances it.

    `mask` and `advance` raise `RequestError` if the grammar cannot go on, which fails only that request.
    """

    def mask(self) -> bytes | None:
        """Returns the bitmask of the tokens that may come next, as `LogitEdits.allowed`.

        EOS tokens are allowed wherever the text may end.
        """

    def advance(self, token: int) -> bool:
        """Consumes an allowed token. Returns whether it was the EOS that ends the text."""

    def needs_check(self) -> bool:
        """Returns whether the next `mask` must validate a JSON value that the last token finished.

        That can block for a second, so the step thread must not be the one to compute that mask.
        """

    def roll_back(self, tokens: int) -> None:
        """Undoes the last `tokens` calls of `advance`, and any failure that they caused."""


def mask_allows(mask: bytes | None, token: int) -> bool:
    """Returns whether the token's bit is set. Each byte holds eight tokens, lowest bit first. None allows all."""
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)
