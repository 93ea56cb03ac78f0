"""Builds the grammar of each function's arguments, in whichever syntax a call has."""

from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from headrace.core.constraint import CUSTOM_INPUT
from headrace.text.chat.formats.description import Arguments, GemmaArguments, JsonArguments, PythonArguments
from headrace.text.grammar.calls.gemma_arguments import GemmaGrammar
from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.calls.python_arguments import PythonGrammar
from headrace.text.grammar.calls.shapes import Parameters, UntranslatableError
from headrace.text.grammar.calls.strings import Text, quoted_string
from headrace.text.grammar.calls.tag_arguments import TagGrammar
from headrace.text.grammar.schema import any_object, read_schema
from headrace.text.grammar.tree import Concat, Node, Rule, literal
from headrace.text.schemas import Schema


class Signature(Struct, frozen=True):
    """A function, and what its arguments must be. With neither `schema` nor `input`, they need only be well formed."""

    name: str
    schema: Schema | None = None
    input: Node | None = None  # the grammar of a custom tool's one argument

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or self.input is not None

    @property
    def subject(self) -> str:
        return f"the arguments of `{self.name}`"


class _Syntax(Protocol):
    """A syntax other than JSON. The last two methods raise `UntranslatableError` for what it cannot enforce."""

    def unconstrained(self) -> Node: ...

    def only_string(self, key: str, text: Text) -> Node: ...

    def arguments(self, parameters: Parameters) -> Node: ...


class ArgumentGrammars:
    """Builds each node once, since the forms of one format often share a syntax."""

    def __init__(self, literals: Literals) -> None:
        self._literals = literals
        self._syntaxes: dict[Arguments, _Syntax] = {}
        self._nodes: dict[tuple[Arguments, str | None], Node] = {}

    def node(self, kind: Arguments, signature: Signature, call_ends: tuple[str, ...] = ()) -> Node:
        """`call_ends` are the markers that close a call. Python's parentheses are not part of the node."""
        key = kind, signature.name if signature.is_constrained else None
        if key not in self._nodes:
            is_json = isinstance(kind, JsonArguments)
            self._nodes[key] = Rule(
                self._in_json(signature) if is_json else self._in_syntax(kind, signature, call_ends)
            )
        return self._nodes[key]

    def _in_json(self, signature: Signature) -> Node:
        if signature.input is not None:
            key = self._literals.lenient(f'{{"{CUSTOM_INPUT}": ')
            return Concat([key, quoted_string((signature.input,)), literal("}")])
        if signature.schema is None:
            return any_object()
        return read_schema(signature.schema, signature.subject, unicode_escapes=True)

    def _in_syntax(self, kind: Arguments, signature: Signature, call_ends: tuple[str, ...]) -> Node:
        syntax = self._syntax(kind, call_ends)
        with suppress(UntranslatableError):
            if signature.input is not None:
                return syntax.only_string(CUSTOM_INPUT, (signature.input,))
            if signature.schema is None:
                return syntax.unconstrained()
            return syntax.arguments(Parameters(signature.schema, signature.subject))
        return self.node(JsonArguments(), signature)

    def _syntax(self, kind: Arguments, call_ends: tuple[str, ...]) -> _Syntax:
        assert not isinstance(kind, JsonArguments)
        if kind not in self._syntaxes:
            if isinstance(kind, PythonArguments):
                self._syntaxes[kind] = PythonGrammar(self._literals)
            elif isinstance(kind, GemmaArguments):
                self._syntaxes[kind] = GemmaGrammar(kind.quote, self._literals)
            else:
                self._syntaxes[kind] = TagGrammar(kind, call_ends, self._literals)
        return self._syntaxes[kind]
