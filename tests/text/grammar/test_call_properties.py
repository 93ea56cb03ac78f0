"""In every built-in format, the grammar, the writer and the parser agree."""

import json
import re

import jsonschema
import pytest

from headrace.core.constraint import InputGrammar
from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.parsers.pieces import Text
from headrace.text.grammar.tools import Function
from tests.text.grammar.call_grammars import CallGrammar

TRIP = {
    "properties": {
        "by": {"$ref": "#/$defs/way"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}", "maxLength": 4},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "fast": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stops": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/stop"}},
    },
    "required": ["by", "note"],
    "additionalProperties": False,
    "$defs": {
        "way": {"enum": ["sea", "sea bed", "1"]},
        "stop": {
            "type": "object",
            "properties": {"at": {"type": "string", "maxLength": 3}},
            "additionalProperties": False,
        },
    },
}
# No syntax but JSON can enforce this.
EITHER = {
    "anyOf": [
        {"properties": {key: {"const": 1}}, "required": [key], "additionalProperties": False} for key in ("x", "y")
    ]
}
INPUT = {"properties": {"input": {"type": "string"}}, "required": ["input"], "additionalProperties": False}
LINES = r"(\+.{0,16}\n){1,2}\\?"
FUNCTIONS = [
    Function("trip", TRIP, True),
    Function("trip.end", {"properties": {}, "additionalProperties": False}, True),
    Function("either", EITHER, True),
    Function("patch", INPUT, True, InputGrammar("regex", LINES)),
]
NOTE = "a < \"b\" \\ 'é'\n  }]"
FULL = "trip", {"by": "1", "code": "AB1", "days": 12, "fast": True, "note": NOTE, "stops": [{"at": "12"}, {}]}
SHORT, END, PATCH = ("trip", {"by": "sea", "note": None}), ("trip.end", {}), ("patch", {"input": '+"a"\t\'\n+\n\\'})
WRONG = [
    ("trip", {"by": "air", "note": ""}),
    ("trip", {"by": "sea"}),
    ("trip", {"by": "sea", "code": "aB", "note": ""}),
    ("trip", {"by": "sea", "code": "ABCDE", "note": ""}),
    ("trip", {"by": "sea", "days": 21, "note": ""}),
    ("trip", {"by": "sea", "note": "", "stops": [{"at": "long"}]}),
    ("trip.end", {"x": 1}),
    ("patch", {"input": "+a"}),
]

pytestmark = pytest.mark.parametrize("name", FORMATS)


def check_calls(calls, text):
    for call in calls:
        assert isinstance(call, tuple), text
        (function,) = (each for each in FUNCTIONS if each.name == call[0])
        jsonschema.Draft202012Validator(function.parameters).validate(call[1])
        assert call[0] != "patch" or re.fullmatch(LINES, call[1]["input"]), text


def as_text(chat_format, text):
    """Returns the output for `text`, ready for a call to follow."""
    return "".join((*chat_format.text_starts[:1], text, *chat_format.text_ends[:1], chat_format.message_start))


@pytest.mark.parametrize("special", [False, True])
def test_required_calls(name, special):
    grammar = CallGrammar(FORMATS[name], FUNCTIONS, special=special)
    for text in grammar.walks(2, seed=name):
        calls = grammar.read(text)
        assert calls, text
        check_calls(calls, text)
    runs = [[FULL], [END], [PATCH]] if FORMATS[name].calls[0].separator is None else [[FULL, END, SHORT, PATCH]]
    for calls in runs:
        assert grammar.accepts(grammar.write(*calls)), grammar.write(*calls)
    for text in ("", "Hi", "Hi " + grammar.write(END), *map(grammar.write, [*WRONG, ("jump", {})])):
        assert not grammar.accepts(text), text


def test_optional_calls(name):
    functions = [FUNCTIONS[0], FUNCTIONS[3], Function("free", {}, False)]
    free = "free", {"z": NOTE, "a-1": [1.5, None, {"k": [True, "s"]}]}
    for parallel, special in ((True, False), (False, True)):
        grammar = CallGrammar(FORMATS[name], functions, special=special, required=False, parallel=parallel)
        before = as_text(FORMATS[name], "Well. ")
        assert grammar.accepts("".join(FORMATS[name].text_starts[:1]) + 'No [1] {"a": 1} <b> >>> trip(')
        for call in (FULL, PATCH, free):
            assert grammar.accepts(before + grammar.write(call)) and grammar.accepts(grammar.write(call)), call
        for call in (WRONG[0], WRONG[-1]):
            assert not grammar.accepts(before + grammar.write(call)) and not grammar.accepts(grammar.write(call)), call
        if FORMATS[name].calls[0].separator is not None:
            assert grammar.accepts(before + grammar.write(SHORT, free)) == parallel
            assert not grammar.accepts(before + grammar.write(SHORT, WRONG[0]))


def test_one_call_or_json(name):
    schema = {"properties": {"name": {"const": "trip"}}, "required": ["name"], "additionalProperties": False}
    options = {"required": False, "parallel": False, "answer_schema": json.dumps(schema | {"type": "object"})}
    grammar = CallGrammar(FORMATS[name], FUNCTIONS[1:], special=True, **options)
    for text in grammar.walks(3, seed=name):
        (block,) = grammar.read(text)
        if isinstance(block, Text):
            assert json.loads(block.text) == {"name": "trip"}, text
        else:
            check_calls([block], text)
    start, end = ("".join(each[:1]) for each in (FORMATS[name].text_starts, FORMATS[name].text_ends))
    assert grammar.accepts(f'{start}{{"name": "trip"}}{end}') and not grammar.accepts(f"{start}Hi{end}")
    assert grammar.accepts(("<|python_tag|>" if name == "llama3" else "") + grammar.write(END))
