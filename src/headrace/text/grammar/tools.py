"""Builds the grammars that constrain tool calls to the format that the model's tool-call parser reads.

In this file a *call* is always a tool call. An *opener* is a string that begins a call, such as `<tool_call>`. There is
one function for each format, and `text/chat/parsers/tool_formats.py` shows an example of each format but harmony.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Final

import msgspec
from msgspec import Struct

from headrace.core.constraint import Grammar, InputGrammar
from headrace.text.chat.parsers import harmony
from headrace.text.chat.parsers import tool_formats as formats
from headrace.text.chat.parsers.xml_arguments import FUNCTION_CLOSE, FUNCTION_OPEN
from headrace.text.grammar.arguments import GemmaValues, keyword_arguments, xml_arguments
from headrace.text.grammar.limits import GrammarError, parse_grammar_json
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.schema import read_schema
from headrace.text.grammar.tags import MarkerBuilder
from headrace.text.grammar.tree import Alternatives, Concat, FreeText, Node, Repeat, Rule, choice, literal
from headrace.text.schemas import Schema

# With any of these keywords, an object may have keys that its `properties` does not list.
OPEN_ENDED: Final = frozenset(("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"))


class Function(Struct, frozen=True):
    name: str
    parameters: Schema
    strict: bool  # If False, keywords that cannot be enforced are dropped instead of failing the request.
    input_grammar: InputGrammar | None = None  # the grammar of a custom tool's one argument


class ToolRules(Struct, frozen=True):
    """What a request allows as tool calls. Its JSON is the text of a `Grammar` of the kind "tools"."""

    format: formats.FormatName
    functions: list[Function]
    required: bool  # whether the output must be tool calls and nothing else
    parallel: bool  # whether the output may have more than one call
    # The JSON Schema that an answer without calls must follow. It is ignored if calls are required.
    answer_schema: str | None = None

    def grammar(self) -> Grammar:
        return Grammar("tools", msgspec.json.encode(self).decode())


class _CallGrammar(Struct, frozen=True):
    """The grammar of one tool-call format."""

    after_opener: dict[str, Node]  # for each marker that opens a call, the node for the rest of that call
    separator: str | None  # the text between two calls, or None if all calls follow a single opener


_Schemas = dict[str, Schema]


def read_tools(text: str, special_tokens: Mapping[str, int]) -> Node:
    """Returns the tree for the serialized `ToolRules` in `text`.

    If calls are optional and there is no answer schema, the output is free text that is constrained only from a marker
    that opens a call. Otherwise the whole output is calls, or JSON that follows the answer schema.
    """
    rules = msgspec.json.decode(text, type=ToolRules)
    markers = MarkerBuilder(special_tokens)
    schemas = {function.name: _arguments_schema(function.parameters) for function in rules.functions}
    if rules.format == "harmony":
        return _harmony(rules, _as_json(schemas), markers)
    call_grammar = _CALL_GRAMMARS[rules.format](schemas, rules.parallel, markers)
    after_opener = {opener: Rule(rest) for opener, rest in call_grammar.after_opener.items()}
    if not rules.required and rules.answer_schema is None:
        call = choice([Concat([markers.text_until((), each, len(each)), rest]) for each, rest in after_opener.items()])
        return Concat([Repeat(call, 0, None), FreeText(())]) if rules.parallel else Alternatives([call, FreeText(())])
    # Here the output is either calls or a JSON answer. llguidance's lexer could not tell a call that starts with "{"
    # from that answer, so openers that start with "{" are left out.
    if not rules.required:
        after_opener = {opener: rest for opener, rest in after_opener.items() if not opener.startswith("{")}
    calls = choice([Concat([markers.marker(opener), rest]) for opener, rest in after_opener.items()])
    if call_grammar.separator is not None:
        calls = _repeated(calls, call_grammar.separator, rules.parallel)
    if rules.required or rules.answer_schema is None:
        return calls
    return Alternatives([calls, read_schema(parse_grammar_json(rules.answer_schema))])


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


def _repeated(call: Node, separator: str, parallel: bool) -> Node:
    return Concat([call, Repeat(Concat([literal(separator), call]), 0, None)]) if parallel else call


def _optional(node: Node) -> Node:
    return Repeat(node, 0, 1)


def _after_name_key(arguments: dict[str, Node], key: str) -> Node:
    """Returns a node for a JSON call, from after `{"name"` to before its closing brace."""
    named: list[Node] = [Concat([literal(f'{name}", "{key}": '), value]) for name, value in arguments.items()]
    return Rule(Concat([literal(': "'), choice(named)]))


def _as_json(schemas: _Schemas) -> dict[str, Node]:
    return {name: read_schema(schema) for name, schema in schemas.items()}


def _hermes(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    call = _after_name_key(_as_json(schemas), "arguments")
    rest = Concat([literal('\n{"name"'), call, markers.marker("}\n" + formats.HERMES_CLOSE)])
    return _CallGrammar({formats.HERMES_OPEN: rest}, "\n")


def _llama3(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    after_name_key = Concat([_after_name_key(_as_json(schemas), "parameters"), literal("}")])
    bare: dict[str, Node] = {
        formats.LLAMA_NAMED: after_name_key,
        formats.LLAMA_TYPED: Concat([literal(', "name"'), after_name_key]),
    }
    tagged = Alternatives([Concat([literal(opener), rest]) for opener, rest in bare.items()])
    return _CallGrammar(bare | {formats.LLAMA_TAG: tagged}, "; ")


def _mistral(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    """Allows both the JSON list and the `[ARGS]` form. A model keeps to the one that it was trained on."""
    arguments, call_id = _as_json(schemas), read_regex("[a-zA-Z0-9]{9}")
    id_key = _optional(Concat([literal(', "id": "'), call_id, literal('"')]))
    item = Concat([literal('{"name"'), _after_name_key(arguments, "arguments"), id_key, literal("}")])
    listed = Concat([_optional(literal(" ")), literal("["), _repeated(item, ", ", parallel), literal("]")])
    id_marker = _optional(Concat([markers.marker(formats.MISTRAL_ID), call_id]))
    between = Rule(Concat([id_marker, markers.marker(formats.MISTRAL_ARGS)]))
    named = [Concat([literal(name), between, value]) for name, value in arguments.items()]
    return _CallGrammar({formats.MISTRAL_CALLS: Alternatives([listed, *named])}, "")


def _python_calls(schemas: _Schemas, parallel: bool) -> tuple[Node, dict[str, Node]]:
    """Returns a node for a list of calls in Python, and for each way in which it can start, a node for the rest."""
    arguments = {name: Rule(Concat([keyword_arguments(schema), literal(")")])) for name, schema in schemas.items()}
    call = choice([Concat([literal(f"{name}("), rest]) for name, rest in arguments.items()])
    more = Repeat(Concat([literal(", "), call]), 0, None if parallel else 0)
    close = Rule(Concat([more, literal("]")]))
    after_opener: dict[str, Node] = {f"[{name}(": Concat([rest, close]) for name, rest in arguments.items()}
    return Concat([literal("["), call, close]), after_opener


def _pythonic(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    calls, after_opener = _python_calls(schemas, parallel)
    tagged = Concat([calls, _optional(markers.marker(formats.PYTHON_CLOSE))])
    return _CallGrammar(after_opener | {formats.PYTHON_OPEN: tagged}, None)


def _lfm2(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    calls, _ = _python_calls(schemas, parallel)
    return _CallGrammar({formats.LFM2_OPEN: Concat([calls, markers.marker(formats.LFM2_CLOSE)])}, None)


def _json_list(opener: str, closer: str, schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    call = Concat([literal('{"name"'), _after_name_key(_as_json(schemas), "arguments"), literal("}")])
    rest = Concat([literal("["), _repeated(call, ", ", parallel), markers.marker(f"]{closer}")])
    return _CallGrammar({opener: rest}, None)


def _gemma4(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    values = GemmaValues(markers)
    named: list[Node] = [Concat([literal(name), values.arguments(schema)]) for name, schema in schemas.items()]
    rest = Concat([literal(formats.GEMMA_CALL), choice(named), markers.marker(formats.GEMMA_CLOSE)])
    return _CallGrammar({formats.GEMMA_OPEN: rest}, "")


def _qwen3_coder(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    """Returns the grammar for Qwen3-Coder's XML calls.

    If the schema of any function cannot be enforced in XML, every function is called in Hermes's JSON format instead.
    Mixing the two formats would favour the functions that can be called in the model's usual XML.
    """
    try:
        named: list[Node] = [
            Concat([literal(f"{name}>\n"), xml_arguments(deepcopy(schema))]) for name, schema in schemas.items()
        ]
    except GrammarError:
        return _hermes(schemas, parallel, markers)
    close = markers.marker(f"{FUNCTION_CLOSE}\n{formats.HERMES_CLOSE}")
    return _CallGrammar({formats.HERMES_OPEN: Concat([literal(f"\n{FUNCTION_OPEN}"), choice(named), close])}, "\n")


def _deepseek_v3(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    named: list[Node] = [
        Concat([literal(f"{name}\n{formats.FENCE_OPEN}\n"), value]) for name, value in _as_json(schemas).items()
    ]
    call = Concat(
        [markers.marker(f"function{formats.CALL_SEPARATOR}"), choice(named), literal(f"\n{formats.FENCE_CLOSE}")]
    )
    return _deepseek(call, "\n", parallel, markers)


def _deepseek_v31(schemas: _Schemas, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    separator = Rule(markers.marker(formats.CALL_SEPARATOR))
    call = choice([Concat([literal(name), separator, value]) for name, value in _as_json(schemas).items()])
    return _deepseek(call, "", parallel, markers)


def _deepseek(call: Node, separator: str, parallel: bool, markers: MarkerBuilder) -> _CallGrammar:
    marked = Rule(Concat([markers.marker(formats.CALL_BEGIN), call, markers.marker(formats.CALL_END)]))
    rest = Concat([_repeated(marked, separator, parallel), markers.marker(formats.CALLS_END)])
    return _CallGrammar({formats.CALLS_BEGIN: rest}, None)


def _harmony(rules: ToolRules, arguments: dict[str, Node], markers: MarkerBuilder) -> Node:
    """Returns a node for gpt-oss's harmony messages that follow the reasoning.

    The header of a tool call has a channel and a recipient (` to=functions.NAME`), in either order. If calls are
    optional, the output may be a message on the `final` channel instead. If there is no answer schema either, any
    number of preambles, which are text messages on the `commentary` channel, may come first.
    """
    marker, to = markers.marker, literal(harmony.TO_FUNCTION)
    channel, start = marker(harmony.COMMENTARY), marker(harmony.ASSISTANT)
    content_type = Alternatives(
        [literal(" json"), Concat([_optional(literal(" ")), marker(f"{harmony.CONSTRAIN}json")])]
    )
    header_end = Rule(Concat([_optional(content_type), marker(harmony.MESSAGE)]))

    def named(between: Node) -> Node:
        return choice([Concat([literal(name), between, value]) for name, value in arguments.items()])

    call = Alternatives(
        [Concat([channel, to, named(header_end)]), Concat([to, named(Rule(Concat([channel, header_end])))])]
    )
    if rules.required:
        return Concat([_optional(start), call])
    if rules.answer_schema is not None:
        final = Concat([marker(harmony.FINAL), header_end, read_schema(parse_grammar_json(rules.answer_schema))])
        return Concat([_optional(start), Alternatives([call, final])])
    free_text = markers.text_until((), harmony.END, len(harmony.END))
    preamble = Concat([channel, marker(harmony.MESSAGE), free_text, start])
    final = Concat([marker(harmony.FINAL), header_end, FreeText(())])
    return Concat([_optional(start), Repeat(preamble, 0, None), Alternatives([call, final])])


_CALL_GRAMMARS: Final[dict[formats.FormatName, Callable[[_Schemas, bool, MarkerBuilder], _CallGrammar]]] = {
    "hermes": _hermes,
    "llama3": _llama3,
    "mistral": _mistral,
    "pythonic": _pythonic,
    "qwen3_coder": _qwen3_coder,
    "gemma4": _gemma4,
    "glm": _hermes,  # GLM's parser reads this format too.
    "granite": partial(_json_list, formats.GRANITE_CALLS, ""),
    "lfm2": _lfm2,
    "nemotron": partial(_json_list, formats.NEMOTRON_OPEN, formats.NEMOTRON_CLOSE),
    "deepseekv3": _deepseek_v3,
    "deepseekv31": _deepseek_v31,
}
