"""Builds the grammar of a run of calls in one `CallForm`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Final

from msgspec import Struct

from headrace.text.chat.formats.description import (
    Arguments,
    CallForm,
    JsonArguments,
    JsonCall,
    OneOf,
    Part,
    PythonArguments,
    Slot,
)
from headrace.text.chat.parsers.layout import layout_of, markers_in
from headrace.text.grammar.calls.arguments import ArgumentGrammars, Signature
from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.tree import Concat, Node, Repeat, Rule, choice, lexeme, literal, optional

# One element of a call: a marker with the whitespace around it, the name, the arguments, or a finished node.
_Element = str | Slot | Arguments | Node

_ID: Final = r"[A-Za-z0-9_-]{1,40}"
_INDEX: Final = r"\d{1,4}"


class Opening(Struct, frozen=True):
    """One way to begin a run of calls: `prefix`, then `marker`, then `rest`."""

    prefix: str  # whitespace or punctuation, such as `[`, that does not by itself show that a call begins
    marker: str  # the text that does, such as `<tool_call>`, or a function's name with what follows it
    rest: Node
    is_slip: bool = False  # whether the model has left out earlier markers, which the parser tolerates


class FormGrammar:
    def __init__(
        self, form: CallForm, signatures: Sequence[Signature], literals: Literals, arguments: ArgumentGrammars
    ) -> None:
        self._form, self._signatures, self._literals, self._arguments = form, signatures, literals, arguments
        self._layout = layout_of(form)
        # Llama, whose calls have no closing marker, may begin one with the key that it saw in the list of tools.
        may_be_typed = self._layout.is_json and not self._layout.closing
        self._calls = [
            [element for part in form.parts for element in self._elements(part, is_typed)]
            for is_typed in ((False, True) if may_be_typed else (False,))
        ]

    def openings(self, separator: Node | None) -> Iterator[Opening]:
        """Yields every way to begin the run. Without a `separator`, the run has one call."""
        # The markers after the first may be left out, because an inferred format may end with the model's stop token.
        closers = [self._nodes([each], self._signatures[0]) for each in _split(self._form.end)]
        ending: Node = Concat([*closers[:1], *map(optional, closers[1:])])
        if separator is not None:
            call = choice([self._sequence(elements, self._signatures) for elements in self._calls])
            ending = Concat([Repeat(Concat([separator, call]), 0, None), ending])
        ending = Rule(ending)
        for call_elements in self._calls:
            elements = [*self._section_start(), *call_elements]
            yield from self._open(elements, ending)
            for at, element in enumerate(elements):
                if not isinstance(element, str):
                    break
                if at and element.strip() in self._layout.inner_openers:
                    yield from self._open(elements[at:], ending, is_slip=True)

    def _section_start(self) -> list[_Element]:
        start = self._form.start
        if len(self._layout.section_opening) > 1 and self._layout.section_opening[-1] == "[":
            marker, bracket, space = start.rpartition("[")  # Mistral's older models write a space before the list.
            return [*_split(marker), optional(literal(" ")), bracket + space]
        return _split(start)

    def _open(self, elements: list[_Element], ending: Node, is_slip: bool = False) -> Iterator[Opening]:
        prefix = ""
        for at, (element, following) in enumerate(pairwise([*elements, ""])):
            if element is Slot.NAME:
                after_name = following if isinstance(following, str) else ""
                marker, gap = self._cut_gap(after_name) if after_name.strip() else (after_name, Concat([]))
                remaining = elements[at + 1 + bool(after_name) :]
                # Functions whose arguments are not constrained share one node, unless the call repeats the name.
                rests: dict[str | None, Node] = {}
                for each in self._signatures:
                    key = each.name if each.is_constrained or Slot.NAME in remaining else None
                    if key not in rests:
                        rests[key] = Concat([gap, self._sequence(remaining, [each]), ending])
                    yield Opening(prefix, each.name + marker, rests[key], is_slip)
                return
            if not isinstance(element, str):
                yield Opening("", prefix, Concat([self._sequence(elements[at:], self._signatures), ending]), is_slip)
                return
            if any(map(str.isalpha, element)):
                marker, gap = self._cut_gap(element.lstrip())
                rest = Concat([gap, self._sequence(elements[at + 1 :], self._signatures), ending])
                yield Opening(prefix + element[: element.index(marker)], marker, rest, is_slip)
                return
            prefix += element

    def _cut_gap(self, text: str) -> tuple[str, Node]:
        marker = text.rstrip()
        space = text[len(marker) :]
        return marker, literal(space) if marker[-1].isalnum() else self._literals.lenient(space)

    def _sequence(self, elements: Sequence[_Element], signatures: Sequence[Signature]) -> Node:
        """Returns a node for the elements. Those from the name to the arguments are built once for each function."""
        own = [at for at, each in enumerate(elements) if each is Slot.NAME or isinstance(each, Arguments)]
        first, last = (own[0], own[-1] + 1) if own else (0, 0)
        per_function = [self._nodes(elements[first:last], each) for each in signatures]
        before, after = (self._nodes(each, signatures[0]) for each in (elements[:first], elements[last:]))
        return Concat([before, choice(per_function) if own else Concat([]), after])

    def _nodes(self, elements: Sequence[_Element], signature: Signature) -> Node:
        nodes: list[Node] = []
        for element in elements:
            if isinstance(element, str):
                nodes.append(self._literals.lenient(element))
            elif isinstance(element, Slot):
                nodes.append(literal(signature.name))
            elif isinstance(element, Arguments):
                nodes.append(self._arguments.node(element, signature, self._layout.closing))
            else:
                nodes.append(element)
        return Concat(nodes)

    def _elements(self, part: Part, is_typed: bool) -> list[_Element]:
        match part:
            case str():
                return _split(part)
            case Slot.ID | Slot.INDEX:
                return [lexeme(read_regex(_ID)) if part is Slot.ID else read_regex(_INDEX)]
            case OneOf():
                return [choice(list(map(self._literals.marker, part.spellings)))]
            case PythonArguments():
                return ["(", part, ")"]
            case JsonCall():
                return self._json_call(part, is_typed)
        return [part]

    def _json_call(self, keys: JsonCall, is_typed: bool) -> list[_Element]:
        # Unless a marker comes first, the parser knows a call by its brace and its first key, so no gap parts them.
        brace = "{ " if any(map(str.isalpha, "".join(self._layout.opening))) else "{"

        def first(text: str) -> list[_Element]:
            return [brace + text] if brace == "{" else [brace, text]

        if keys.name_key is None:
            return [*first('"'), Slot.NAME, '": ', JsonArguments(), " }"]
        name_key, id_key = f'"{keys.name_key}"', f'"{keys.id_key}"'
        named: list[_Element] = [": ", '"', Slot.NAME, '", ', f'"{keys.arguments_key}": ', JsonArguments()]
        call_id: list[_Element] = [": ", '"', lexeme(read_regex(_ID), '"')]
        if keys.id_first:
            return [*first(id_key), *call_id, ", ", name_key, *named, " }"]
        if keys.id_key:
            named.append(optional(self._nodes([", ", id_key, *call_id], self._signatures[0])))
        return [*([*first('"type": "function"'), ", ", name_key] if is_typed else first(name_key)), *named, " }"]


def _split(text: str) -> list[_Element]:
    """Cuts a literal into the markers that the parser knows. Each keeps the whitespace that follows it."""
    pieces: list[_Element] = []
    for marker in markers_in(text):
        rest = text[text.index(marker) + len(marker) :].lstrip()
        pieces.append(text[: len(text) - len(rest)])
        text = rest
    return [*pieces, text] if text else pieces
