"""Grammars that make a model call tools, in the form that its format's parser reads."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Final

import msgspec
from msgspec import Struct

from headrace.core.constraint import Grammar
from headrace.text.chat.parsers import harmony
from headrace.text.chat.parsers import tool_formats as formats
from headrace.text.chat.parsers.xml_arguments import FUNCTION_CLOSE, FUNCTION_OPEN
from headrace.text.grammar.arguments import keyword_arguments, xml_arguments
from headrace.text.grammar.limits import GrammarError, read_json
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.schema import read_schema
from headrace.text.grammar.tags import Speller
from headrace.text.grammar.tree import Alternatives, FreeText, Node, Repeat, Rule, Series, choice, literal
from headrace.text.schemas import Schema

OPEN_ENDED: Final = frozenset(("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"))


class Function(Struct, frozen=True):
    name: str
    parameters: Schema
    strict: bool  # the schema must hold; otherwise it is followed as far as it can be


class ToolRules(Struct, frozen=True):
    format: formats.FormatName
    functions: list[Function]
    required: bool  # the answer is calls and nothing else
    parallel: bool
    answer_schema: str | None = None  # unless calls are required, the answer is either calls or JSON of this schema

    def grammar(self) -> Grammar:
        return Grammar("tools", msgspec.json.encode(self).decode())


class _Forms(Struct, frozen=True):
    """Each marker that opens a call, with the rest of that call."""

    rests: dict[str, Node]
    separator: str | None  # between calls; None if one opener covers them all


_Schemas = dict[str, Schema]


def read_tools(text: str, special_tokens: Mapping[str, int]) -> Node:
    rules = msgspec.json.decode(text, type=ToolRules)
    speller = Speller(special_tokens)
    schemas = {function.name: _arguments(function.parameters) for function in rules.functions}
    if rules.format == "harmony":
        return _harmony(rules, _as_json(schemas), speller)
    forms = _FORMS[rules.format](schemas, rules.parallel, speller)
    rests = {opener: Rule(rest) for opener, rest in forms.rests.items()}
    if not rules.required and rules.answer_schema is None:
        call = choice([Series([speller.text_until((), each, len(each)), rest]) for each, rest in rests.items()])
        return Series([Repeat(call, 0, None), FreeText(())]) if rules.parallel else Alternatives([call, FreeText(())])
    if not rules.required:  # the lexer could not tell a bare JSON call from the answer
        rests = {opener: rest for opener, rest in rests.items() if not opener.startswith("{")}
    calls = choice([Series([speller.marker(opener), rest]) for opener, rest in rests.items()])
    if forms.separator is not None:
        calls = _several(calls, forms.separator, rules.parallel)
    if rules.required or rules.answer_schema is None:
        return calls
    return Alternatives([calls, read_schema(read_json(rules.answer_schema))])


def _arguments(schema: Schema) -> Schema:
    """An object, which takes only the keys that it lists unless it says otherwise."""
    if "$ref" not in schema:
        schema = schema | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and not OPEN_ENDED & schema.keys():
        return schema | {"additionalProperties": not all(isinstance(name, str) and name in listed for name in required)}
    return schema


def _several(call: Node, separator: str, parallel: bool) -> Node:
    return Series([call, Repeat(Series([literal(separator), call]), 0, None)]) if parallel else call


def _optional(node: Node) -> Node:
    return Repeat(node, 0, 1)


def _after_name_key(arguments: dict[str, Node], key: str) -> Node:
    """A JSON call from after `{"name"` to before its last brace."""
    named: list[Node] = [Series([literal(f'{name}", "{key}": '), value]) for name, value in arguments.items()]
    return Rule(Series([literal(': "'), choice(named)]))


def _as_json(schemas: _Schemas) -> dict[str, Node]:
    return {name: read_schema(schema) for name, schema in schemas.items()}


def _hermes(schemas: _Schemas, parallel: bool, speller: Speller) -> _Forms:
    call = _after_name_key(_as_json(schemas), "arguments")
    rest = Series([literal('\n{"name"'), call, speller.marker("}\n" + formats.HERMES_CLOSE)])
    return _Forms({formats.HERMES_OPEN: rest}, "\n")


def _llama3(schemas: _Schemas, parallel: bool, speller: Speller) -> _Forms:
    named = Series([_after_name_key(_as_json(schemas), "parameters"), literal("}")])
    bare: dict[str, Node] = {formats.LLAMA_NAMED: named, formats.LLAMA_TYPED: Series([literal(', "name"'), named])}
    tagged = Alternatives([Series([literal(opener), rest]) for opener, rest in bare.items()])
    return _Forms(bare | {formats.LLAMA_TAG: tagged}, "; ")


def _mistral(schemas: _Schemas, parallel: bool, speller: Speller) -> _Forms:
    """Both forms are open, and a model keeps to the one that it was trained on."""
    arguments, call_id = _as_json(schemas), read_regex("[a-zA-Z0-9]{9}")
    id_key = _optional(Series([literal(', "id": "'), call_id, literal('"')]))
    item = Series([literal('{"name"'), _after_name_key(arguments, "arguments"), id_key, literal("}")])
    listed = Series([_optional(literal(" ")), literal("["), _several(item, ", ", parallel), literal("]")])
    id_marker = _optional(Series([speller.marker(formats.MISTRAL_ID), call_id]))
    between = Rule(Series([id_marker, speller.marker(formats.MISTRAL_ARGS)]))
    named = [Series([literal(name), between, value]) for name, value in arguments.items()]
    return _Forms({formats.MISTRAL_CALLS: Alternatives([listed, *named])}, "")


def _pythonic(schemas: _Schemas, parallel: bool, speller: Speller) -> _Forms:
    arguments = {name: Rule(Series([keyword_arguments(schema), literal(")")])) for name, schema in schemas.items()}
    call = choice([Series([literal(f"{name}("), rest]) for name, rest in arguments.items()])
    more = Repeat(Series([literal(", "), call]), 0, None if parallel else 0)
    close = Rule(Series([more, literal("]")]))
    rests: dict[str, Node] = {f"[{name}(": Series([rest, close]) for name, rest in arguments.items()}
    tagged = Series([literal("["), call, close, _optional(speller.marker(formats.PYTHON_CLOSE))])
    return _Forms(rests | {formats.PYTHON_OPEN: tagged}, None)


def _qwen3_coder(schemas: _Schemas, parallel: bool, speller: Speller) -> _Forms:
    """If XML cannot hold one function's schema, all take JSON: the model must not be steered to the others."""
    try:
        named: list[Node] = [
            Series([literal(f"{name}>\n"), xml_arguments(deepcopy(schema))]) for name, schema in schemas.items()
        ]
    except GrammarError:
        return _hermes(schemas, parallel, speller)
    close = speller.marker(f"{FUNCTION_CLOSE}\n{formats.HERMES_CLOSE}")
    return _Forms({formats.HERMES_OPEN: Series([literal(f"\n{FUNCTION_OPEN}"), choice(named), close])}, "\n")


def _deepseek_v3(schemas: _Schemas, parallel: bool, speller: Speller) -> _Forms:
    named: list[Node] = [
        Series([literal(f"{name}\n{formats.FENCE_OPEN}\n"), value]) for name, value in _as_json(schemas).items()
    ]
    call = Series(
        [speller.marker(f"function{formats.CALL_SEPARATOR}"), choice(named), literal(f"\n{formats.FENCE_CLOSE}")]
    )
    return _deepseek(call, "\n", parallel, speller)


def _deepseek_v31(schemas: _Schemas, parallel: bool, speller: Speller) -> _Forms:
    separator = Rule(speller.marker(formats.CALL_SEPARATOR))
    call = choice([Series([literal(name), separator, value]) for name, value in _as_json(schemas).items()])
    return _deepseek(call, "", parallel, speller)


def _deepseek(call: Node, separator: str, parallel: bool, speller: Speller) -> _Forms:
    marked = Rule(Series([speller.marker(formats.CALL_BEGIN), call, speller.marker(formats.CALL_END)]))
    rest = Series([_several(marked, separator, parallel), speller.marker(formats.CALLS_END)])
    return _Forms({formats.CALLS_BEGIN: rest}, None)


def _harmony(rules: ToolRules, arguments: dict[str, Node], speller: Speller) -> Node:
    """The messages after the thought. A call ends the turn, and names its function before or after its channel."""
    marker, to = speller.marker, literal(harmony.TO_FUNCTION)
    channel, start = marker(harmony.COMMENTARY), marker(harmony.ASSISTANT)
    kinds = Alternatives([literal(" json"), Series([_optional(literal(" ")), marker(f"{harmony.CONSTRAIN}json")])])
    body = Rule(Series([_optional(kinds), marker(harmony.MESSAGE)]))

    def named(between: Node) -> Node:
        return choice([Series([literal(name), between, value]) for name, value in arguments.items()])

    call = Alternatives([Series([channel, to, named(body)]), Series([to, named(Rule(Series([channel, body])))])])
    if rules.required:
        return Series([_optional(start), call])
    if rules.answer_schema is not None:
        final = Series([marker(harmony.FINAL), body, read_schema(read_json(rules.answer_schema))])
        return Series([_optional(start), Alternatives([call, final])])
    words = speller.text_until((), harmony.END, len(harmony.END))
    preamble = Series([channel, marker(harmony.MESSAGE), words, start])
    final = Series([marker(harmony.FINAL), body, FreeText(())])
    return Series([_optional(start), Repeat(preamble, 0, None), Alternatives([call, final])])


_FORMS: Final[dict[formats.FormatName, Callable[[_Schemas, bool, Speller], _Forms]]] = {
    "hermes": _hermes,
    "llama3": _llama3,
    "mistral": _mistral,
    "pythonic": _pythonic,
    "qwen3_coder": _qwen3_coder,
    "deepseekv3": _deepseek_v3,
    "deepseekv31": _deepseek_v31,
}
