"""Properties that hold in every built-in format, on seeded calls with hard values."""

import json
import random
import re
from itertools import pairwise

import pytest

from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.cursor import Cursor
from headrace.text.chat.parsers.pieces import BrokenCall, CallArguments, CallStart, Reasoning, Text, ToolCall, blocks
from headrace.text.schemas import type_of
from tests.support.parsing import parse, stream, write

every_format = pytest.mark.parametrize("name", sorted(name for name in FORMATS if FORMATS[name].calls))

STRINGS = [
    "", "12", "null", "True", "\n", "\n a\n\n", " é😀 ", 'say "hi"', "it's", "C:\\new\\", '{"a": [1}', "a<b>c</b>",
    "x=1), f(", "&amp;", "\t\x01\u2028", "```", "]]>", "</think>", "1" * 50,
]  # fmt: skip
SCALARS = [*STRINGS, None, True, False, 0, -7, 2**70, 1.5, -2.5e-9]
KEYS = ["a", "name", "class", "b-c", "item", "type"]
# A whole tag or special token, or else one character.
TOKEN = re.compile(r"<!\[CDATA\[|\]\]>|(?:\]<\]minimax\[>\[)?<[^<>]+>\n?|\[[A-Z_]+\]|(?s:.)")


def draw_value(rng, scalars, depth=0):
    kind = rng.random() if depth < 2 else 1
    if kind < 0.15:
        return [draw_value(rng, scalars, depth + 1) for _ in range(rng.randrange(3))]
    return draw_object(rng, scalars, depth + 1) if kind < 0.3 else rng.choice(scalars)


def draw_object(rng, scalars, depth=0):
    return {key: draw_value(rng, scalars, depth) for key in sorted(rng.sample(KEYS, rng.randrange(4)))}


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(each) for key, each in value.items()}}
    return {"type": type_of(value)} | ({"prefixItems": list(map(schema_of, value))} if isinstance(value, list) else {})


def draw_calls(rng, form, scalars):
    """Returns calls, and the functions that they call."""
    names = ["get.time", "ns:add-2"][: 1 if form.separator is None else rng.choice([1, 2])]
    arguments = {name: draw_object(rng, scalars) for name in names}
    calls = [ToolCall(name, json.dumps(each, ensure_ascii=False)) for name, each in arguments.items()]
    return calls, {name: schema_of(each) for name, each in arguments.items()}


def whole_turn(chat_format, calls):
    """Returns reasoning, text and then the calls, as a model would write them."""
    reasoning, start = chat_format.reasoning, chat_format.message_start
    text = "".join((*chat_format.text_starts[:1], "So.", *chat_format.text_ends[:1], start, calls))
    return f"{reasoning.start}Hm.{reasoning.end}{start}{text}" if reasoning else text


@every_format
def test_calls_parse_back_however_they_are_split(name):
    rng, chat_format = random.Random(name), FORMATS[name]
    thinking = chat_format.reasoning and chat_format.reasoning.after("", wanted=True)
    for _ in range(6):
        form = rng.choice(chat_format.calls)
        calls, functions = draw_calls(rng, form, SCALARS)
        text = whole_turn(chat_format, write_calls(form, calls))
        pieces = stream([text], name, thinking, functions=functions)
        assert blocks(pieces) == [*([Reasoning("Hm.")] if thinking else []), Text("So."), *calls], text
        cuts = [0, *sorted(rng.choices(range(len(text)), k=8)), len(text)]
        for chunks in ([*text, ""], [text[start:end] for start, end in pairwise(cuts)]):
            assert stream(chunks, name, thinking, functions=functions) == pieces, chunks


@every_format
def test_a_missing_or_doubled_token_never_changes_a_value(name):
    rng, form = random.Random(name), FORMATS[name].calls[0]
    for _ in range(2):
        calls, functions = draw_calls(rng, form, ["Brest", "one\ntwo", 7, True])
        tokens = TOKEN.findall(text := write_calls(form, calls))
        for at, token in enumerate(tokens):
            # A change to a letter, a digit or a space gives a different call that is just as valid.
            if len(token) == 1 and token not in '{}[]()",:=<>':
                continue
            for count in (0, 2):
                damaged = "".join((*tokens[:at], token * count, *tokens[at + 1 :]))
                for block in blocks(stream([damaged], name, functions=functions)):
                    assert not isinstance(block, ToolCall) or block in calls, (text, damaged)


@every_format
def test_output_that_is_cut_short_has_no_wrong_call_and_no_json(name):
    call = ToolCall("add", '{"a": {"b": "x"}, "c": 12}')
    text = write(name, call)
    for length in range(len(text) - 1, 0, -3):
        pieces = stream([text[:length]], name, cut_short=True)
        assert [block for block in blocks(pieces) if isinstance(block, ToolCall)] in ([], [call]), text[:length]
        for fragments, end in pairwise(pieces):
            if isinstance(end, BrokenCall):
                with pytest.raises(json.JSONDecodeError):
                    json.loads(fragments.text)
        if not FORMATS[name].message_start:
            assert blocks(pieces) in ([Text(text[:length])], [call])


@every_format
@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null"]}], ids=["string", "nullable"])
def test_a_long_string_is_streamed_as_it_is_written(name, schema):
    line = 'print("a" < b)\n'
    text = write(name, ToolCall("add", json.dumps({"a": f"{line * 5}HERE."})))
    parser = create_parser(FORMATS[name], None, {"add": {"properties": {"a": schema}}})
    start, *fragments = parser.feed(text[: text.index("HERE") + 4])
    assert start == CallStart("add")
    assert "".join(each.text for each in fragments) == json.dumps({"a": f"{line * 5}HERE"})[:-2]
    assert parser.feed(".") == [CallArguments(".")]


@every_format
def test_an_array_is_streamed_as_it_is_written(name):
    arguments = {"a": [{"new": "HERE.", "old": "x"}]}
    text = write(name, ToolCall("add", json.dumps(arguments)))
    parser = create_parser(FORMATS[name], None, {"add": schema_of(arguments)})
    _, *fragments = parser.feed(text[: text.index("HERE") + 4])
    assert "".join(each.text for each in fragments) == '{"a": [{"new": "HERE'


@every_format
def test_the_work_is_proportional_to_the_output(name, monkeypatch):
    """Counts the characters that are consumed, some of them twice, in calls that never end."""
    consumed, consume = [], Cursor._consume
    monkeypatch.setattr(Cursor, "_consume", lambda self, count: consumed.append(count) or consume(self, count))
    call = write(name, ToolCall("add", '{"a": "HERE"}')).partition("HERE")[0]
    for unit in (call, call[len(TOKEN.match(call)[0]) :], call[: len(call) // 2]):
        work = []
        for repeats in (6, 24):
            consumed.clear()
            stream([f"{unit}\n" * repeats], name)
            work.append(sum(consumed))
        assert work[1] < 5 * work[0]


@every_format
def test_any_markers_in_any_order_parse_the_same_however_they_are_split(name):
    rng, chat_format = random.Random(name), FORMATS[name]
    call = write(name, ToolCall("add", '{"a": "x", "b": [1]}'))
    parts = [*chat_format.answer_markers(), *(chat_format.reasoning.markers if chat_format.reasoning else ())]
    parts += [*TOKEN.findall(call), "add", "\n", " "]
    thinking = chat_format.reasoning and chat_format.reasoning.after("", wanted=True)
    for _ in range(8):
        chosen = [rng.choice([rng.choice(parts), call[: rng.randrange(len(call) + 9)]]) for _ in range(4)]
        for block in parse("".join(chosen), name, thinking, cut_short=rng.random() < 0.3):
            assert not isinstance(block, ToolCall) or isinstance(json.loads(block.arguments), dict)
