"""Grammars: which tokens an answer may go on with."""

from typing import Literal, Protocol

from msgspec import Struct

GrammarKind = Literal["json_schema", "regex", "ebnf", "structural_tag"]


class Thinking(Struct, frozen=True, gc=False):
    """An answer may begin with thought between two markers."""

    start: str
    end: str
    begun: bool  # the thought is under way from the first token; otherwise only the start marker begins one
    budget: int | None = None  # tokens of thought, after which the end marker is forced


class Grammar(Struct, frozen=True, gc=False):
    """The source of a constraint. `kind` is also the name of the request field that carried it."""

    kind: GrammarKind | Literal["tools", "thinking_budget"]
    text: str  # empty for a `thinking_budget`, which leaves the answer itself free
    thinking: Thinking | None = None  # the grammar sleeps through it
    leads: tuple[str, ...] = ()  # markers, one of which comes before the text that it describes


class Constraint(Protocol):
    """One request's place in its grammar. Made by `text`, driven by the scheduler.

    `mask` and `advance` raise `RequestError` if the grammar cannot go on, which fails that request alone.
    """

    def mask(self) -> bytes | None:
        """The tokens that may come next, as `LogitEdits.allowed`. An EOS token is one where the text may end."""

    def advance(self, token: int) -> bool:
        """Take an allowed token, and say whether it was the EOS that ends the text."""

    def roll_back(self, tokens: int) -> None:
        """Forget the latest tokens that `advance` took, and any failure that they led to."""
