"""Builds the grammar of an answer that may call tools. `calls` builds the calls, and this file what surrounds them.

In this file a *call* is always a tool call.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Final

import msgspec
from msgspec import Struct

from headrace.core.constraint import Grammar, InputGrammar
from headrace.text.chat.formats.description import CallForm, ChatFormat
from headrace.text.grammar.calls.arguments import ArgumentGrammars, Signature
from headrace.text.grammar.calls.forms import FormGrammar, Opening
from headrace.text.grammar.calls.literals import Literals
from headrace.text.grammar.calls.strings import ANY_TEXT
from headrace.text.grammar.lark_reader import read_lark
from headrace.text.grammar.limits import GrammarError, parse_grammar_json
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.rust_regex import read_rust_regex
from headrace.text.grammar.schema import read_schema
from headrace.text.grammar.tree import (
    Alternatives,
    Concat,
    FreeText,
    Node,
    Prelexed,
    Repeat,
    Rule,
    choice,
    lexeme,
    literal,
    optional,
)
from headrace.text.grammar.wrappers import answer_leads, wrap_answer
from headrace.text.schemas import Schema

# With any of these keywords, an object may have keys that its `properties` does not list.
OPEN_ENDED: Final = frozenset(("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"))

_BEFORE_NAME: Final = r"\s*(functions\.)?"  # what the parser skips between a bracket and a function's name


class Function(Struct, frozen=True):
    name: str
    parameters: Schema
    strict: bool  # If False, keywords that cannot be enforced are dropped instead of failing the request.
    input_grammar: InputGrammar | None = None  # the grammar of a custom tool's one argument; it replaces `parameters`


class ToolRules(Struct, frozen=True):
    """What a request allows as tool calls. Its JSON is the text of a `Grammar` of the kind "tools"."""

    format: ChatFormat
    functions: list[Function]
    required: bool  # whether the output must be tool calls and nothing else
    parallel: bool  # whether the output may have more than one call
    # The JSON Schema that an answer without calls must follow. It is ignored if calls are required.
    answer_schema: str | None = None
    in_text: bool = False  # whether the prompt has already begun the answer's text

    def grammar(self) -> Grammar:
        return Grammar("tools", msgspec.json.encode(self).decode())


def read_tools(text: str, special_tokens: Mapping[str, int]) -> Node:
    """Returns the tree for the serialized `ToolRules` in `text`."""
    rules = msgspec.json.decode(text, type=ToolRules)
    answer = _AnswerGrammar(rules, Literals(special_tokens))
    if rules.required:
        return Prelexed(answer.only_calls())
    schema = rules.answer_schema
    return Prelexed(answer.text_with_calls() if schema is None else answer.calls_or_json(schema))


class _AnswerGrammar:
    def __init__(self, rules: ToolRules, literals: Literals) -> None:
        self._rules, self._format, self._literals = rules, rules.format, literals
        self._message_start = rules.format.message_start
        signatures = [_signature(function, rules.required) for function in rules.functions]
        arguments = ArgumentGrammars(literals)
        forms = rules.format.calls if signatures else ()
        self._forms = [(form, FormGrammar(form, signatures, literals, arguments)) for form in forms]
        # What may follow the last call.
        ends = (optional(literals.marker(end)) for end in rules.format.text_ends)
        self._tail = Rule(Concat([self._gap(), *ends]))

    def only_calls(self) -> Node:
        return Concat([self._gap(), self._calls_first(self._runs())])

    def calls_or_json(self, schema: str) -> Node:
        leads, runs = answer_leads(self._format, self._rules.in_text), self._runs()
        # llguidance's lexer could not tell a call that starts with "{" from the answer.
        if not self._message_start:
            runs = [each for each in runs if not (each.prefix + each.marker).startswith("{")]
        if not runs:
            raise GrammarError("this model's tool calls cannot be told from a JSON answer; drop one of the two")
        answer = wrap_answer(read_schema(parse_grammar_json(schema)), leads, self._format.text_ends, self._literals)
        return Alternatives([self._calls_first(runs), answer])

    def text_with_calls(self) -> Node:
        """Returns a node for free text that is constrained from each marker at which the parser begins a call."""
        if self._message_start:
            return self._messages()
        continuing: list[Opening] = []  # the calls after which the text goes on
        final: list[Opening] = []
        for form, grammar in self._forms:
            # The text between two calls can take the place of their separator, unless the calls share a section.
            separator = self._separator(form) if form.start else None
            goes_on = self._separator(form) is not None and bool(form.end or not form.start)
            (continuing if goes_on else final).extend(grammar.openings(separator))
        separators = [form.separator or "" for form, _ in self._forms]
        markers = self._text_markers(*self._format.text_starts, *self._format.text_ends, *separators)
        return self._text([*markers, *self._after_text(continuing, final)], self._after_text(final, continuing))

    def _messages(self) -> Node:
        """Returns a node for any number of text messages, and then perhaps the messages of calls."""
        literals, start, runs = self._literals, self._message_start, self._runs()
        headers = list(map(literals.marker, self._format.text_starts))
        calls = [Rule(choice(list(map(self._opened, runs))))] if runs else []
        markers = self._text_markers(*self._format.text_ends)
        if any(map(str.isalpha, start)):
            next_message = literals.text_until((), start, len(start))
            markers += (Concat([next_message, header]) for header in headers)
            text = self._text(markers, [Concat([next_message, each]) for each in calls])
        else:  # Text may quote punctuation such as `>>>`, so a call begins only with what follows that.
            openings = [Opening(start + each.prefix, each.marker, each.rest) for each in runs]
            text = self._text(markers, self._after_text(openings))
        if self._rules.in_text:
            return text
        first: list[Node]
        if headers:
            first = [Concat([choice(headers), text]), *(Concat([each, self._tail]) for each in calls)]
        else:  # The first message is text unless it starts as a call does. A lazy lexeme takes precedence over text.
            starts = (FreeText((), each.marker, lazy=True, matches=(literal(each.prefix),)) for each in runs)
            first = [text, *(Concat([head, each.rest, self._tail]) for head, each in zip(starts, runs, strict=True))]
        return Concat([optional(literals.marker(start)), choice(first)])

    def _text(self, continuing: list[Node], final: list[Node]) -> Node:
        """Each node is text and a marker or a call. After one of `final`, the answer ends."""
        end = choice([FreeText(()), *(Concat([each, self._tail]) for each in final)])
        return Rule(Concat([Repeat(choice(continuing), 0, None), end]) if continuing else end)

    def _text_markers(self, *markers: str) -> list[Node]:
        """Returns a node for text up to each marker that has a special token. Free text allows the others anyway."""
        special = dict.fromkeys(marker.strip() for marker in markers if self._literals.has_special_token(marker))
        return [self._literals.text_until((), marker, len(marker)) for marker in special]

    def _after_text(self, openings: list[Opening], rivals: Sequence[Opening] = ()) -> list[Node]:
        """Returns nodes for text followed by one of the openings. `rivals` are the others that may end the text."""
        markers = {each.marker for each in (*openings, *rivals) if not each.prefix.strip()}
        nodes: list[Node] = []
        # The lexer slows down with each lexeme that scans the text, so openings that differ only in a name share one.
        names: defaultdict[tuple[str, Node], list[Node]] = defaultdict(list)
        for each in openings:
            if each.prefix.strip() and not self._literals.has_special_token(each.prefix + each.marker):
                names[each.prefix.strip(), each.rest].append(literal(each.marker))
                continue
            marker = each.prefix.lstrip() + each.marker
            # If one marker begins with another, the text ends at the shorter one.
            shortest = min(len(other) for other in (marker, *markers) if marker.startswith(other))
            nodes.append(Concat([self._literals.text_until((), marker, shortest), each.rest]))
        skipped = read_regex(_BEFORE_NAME)
        for (prefix, rest), named in names.items():
            text = Concat([ANY_TEXT, literal(prefix), skipped, choice(named)])
            nodes.append(Concat([FreeText((), lazy=True, matches=(text,)), rest]))
        return nodes

    def _calls_first(self, runs: list[Opening]) -> Node:
        """Returns a node for an answer that has no text. The prompt or the model may still open and close a text."""
        marker, starts, ends = self._literals.marker, self._format.text_starts, self._format.text_ends
        if self._message_start and self._rules.in_text:
            before = marker("".join(ends[:1]) + self._message_start)
        elif self._message_start:
            before = optional(marker(self._message_start))
        else:
            before = Concat(
                [optional(marker(each[0])) for each in (() if self._rules.in_text else starts, ends) if each]
            )
        return Concat([before, choice(list(map(self._opened, runs))), self._tail])

    def _runs(self) -> list[Opening]:
        """Returns the proper openings of every form, each with all the calls that may follow."""
        openings = (each for form, grammar in self._forms for each in grammar.openings(self._separator(form)))
        return [each for each in openings if not each.is_slip]

    def _opened(self, opening: Opening) -> Node:
        # The whitespace in a message's header separates its words.
        prefix = literal(opening.prefix) if self._message_start else self._literals.lenient(opening.prefix)
        start = Concat([prefix, self._literals.marker(opening.marker)])
        # In one lexeme, the start of a call such as `[f(` is not lost to the `[false` of a JSON answer.
        return Concat([lexeme(start) if opening.prefix.strip() and start.regular else start, opening.rest])

    def _separator(self, form: CallForm) -> Node | None:
        if form.separator is None or not self._rules.parallel:
            return None
        return self._literals.lenient(form.separator) if form.separator.strip() else self._gap(form.separator)

    def _gap(self, written: str = "") -> Node:
        """Returns a node for the whitespace before, between or after calls."""
        return literal(written) if self._message_start else self._literals.gap(written)


def _signature(function: Function, required: bool) -> Signature:
    if grammar := function.input_grammar:
        read = read_lark if grammar.syntax == "lark" else read_rust_regex
        try:
            return Signature(function.name, input=read(grammar.definition))
        except GrammarError as error:
            raise GrammarError(f"the grammar of `{function.name[:80]}` is invalid: {error}") from None
    if required or function.strict or function.parameters:
        return Signature(function.name, _arguments_schema(function.parameters))
    return Signature(function.name)


def _arguments_schema(schema: Schema) -> Schema:
    """Returns the schema as an object that takes only its listed keys, unless it explicitly allows others."""
    if "$ref" not in schema:
        schema = schema | {"type": "object"}
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list) and not OPEN_ENDED & schema.keys():
        # If `required` names a key that `properties` does not list, additional keys must stay allowed. Otherwise no
        # object could match the schema.
        lists_required = all(isinstance(name, str) and name in properties for name in required)
        return schema | {"additionalProperties": not lists_required}
    return schema
