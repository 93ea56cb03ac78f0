import json
import re

import pytest

ARGUMENTS = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
CALL = {"type": "json_schema", "json_schema": ARGUMENTS}
TEXT = {"type": "any_text"}


def legacy(begin, end, trigger):
    structures = [{"begin": begin, "schema": ARGUMENTS, "end": end}]
    return {"type": "structural_tag", "structures": structures, "triggers": [trigger]}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def const(value):
    return {"type": "const_string", "value": value}


def sequence(*elements):
    return {"type": "sequence", "elements": elements}


def triggered(**options):
    tags = [
        tag("<f=a>", CALL, "</f>"),
        tag("<f=b>", {"type": "json_schema", "json_schema": {"type": "integer"}}, "</f>"),
    ]
    return {"type": "triggered_tags", "triggers": ["<f="], "tags": tags, **options}


A, B = '<f=a>{"n": 1}</f>', "<f=b>42</f>"


@pytest.mark.parametrize(
    ("begin", "end", "trigger"),
    [
        ("<function=add>", "</function>", "<function="),
        ("<tool_call>\n", "\n</tool_call>", "<tool_call>"),
        ('<call>{"name": "add", "arguments": ', "}", "<call>"),
        ("<|im_start|>add ", " <|endoftext|>", "<|im_start|>"),
        ("<|im_start|>add", "", "<|im_"),
        ("\n<|im_start|>add", ";", "\n<|im_start|>add"),
        ("<f><|im_start|>", "</f>", "<f>"),
    ],
)
def test_a_trigger_commits_to_a_structure(grammars, begin, end, trigger):
    source, call = legacy(begin, end, trigger), f'{begin}{{"n": 2}}{end}'
    for text in ("", "No call <", call, f"Sure é.{call} and {call}{call} Done."):
        assert grammars.accepts("structural_tag", source, text), text
    for text in (f"Sure {begin}", call.replace("2", "3"), f"{call} {begin}oops"):
        assert not grammars.accepts("structural_tag", source, text), text


def test_spelling_out_a_special_trigger_does_not_escape_it(grammars):
    source = legacy("<|im_start|>", ";", "<|im_start|>")
    for rest, good in (('{"n": 1};', True), ("oops", False)):
        spelled = [token for letter in f"<|im_start|>{rest}" for token in grammars.tokenizer.encode(letter)]
        assert grammars.accepts("structural_tag", source, spelled) == good


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (triggered(), [f"x{A}y{B}z"], ['<f=b>{"n": 1}</f>', "<f=c>"]),
        (triggered(at_least_one=True), [A, f"{B} and {A}."], ["", f"x{A}"]),
        (triggered(stop_after_first=True), ["x", f"x{A}"], [f"{A}x", A + B]),
        (triggered(excludes=["no"]), [f"n{A}o"], ["oh no", f"no{A}"]),
        (triggered(triggers=["<f=", "<g"]), [A], ["<g"]),
        (tag("<all>", triggered(), "</all>"), [f"<all>x{A}y</all>"], [f"<all>{A}", "<all></all>x"]),
        (sequence(tag("<t>", TEXT, "</t>"), CALL), ['<t>a < b</t>{"n":1}'], ['<t></t>x</t>{"n":1}']),
        (sequence(tag("", TEXT, "<|im_start|>"), triggered()), [f"hm<|im_start|>so {B}"], ["hm"]),
        (sequence(TEXT, const("="), {"type": "regex", "pattern": r"^\d+$"}, const("0")), ["x=100"], ["x=0", "=x=10"]),
        (tag("(", {"type": "grammar", "grammar": 'root ::= "a" root?'}, [")", "a]"]), ["(aa)", "(aa]"], ["(a]"]),
        ({"type": "tags_with_separator", "tags": triggered()["tags"], "separator": ", "}, ["", f"{A}, {B}"], [A + B]),
        ({"type": "or", "elements": [const("no"), CALL]}, ["no", '{"n": 2}'], ["n"]),
        (
            sequence({"type": "optional", "content": const("a")}, {"type": "plus", "content": const("ab")}),
            ["ab"],
            ["a"],
        ),
        ({"type": "star", "content": const("ab")}, ["", "abab"], ["aba"]),
        ({"type": "repeat", "min": 2, "max": -1, "content": CALL}, ['{"n":1}{"n":2}{"n":1}'], ['{"n":1}']),
    ],
)
def test_formats(grammars, form, good, bad):
    source = {"type": "structural_tag", "format": form}
    assert [text for text in good + bad if grammars.accepts("structural_tag", source, text)] == good


def test_random_calls_parse(grammars):
    source = {"type": "structural_tag", "format": triggered(at_least_one=True)}
    for text in grammars.walks("structural_tag", source):
        calls = re.findall(r"<f=([ab])>(.*?)</f>", text, re.DOTALL)
        assert len(calls) == text.count("<f=") > 0
        for name, body in calls:
            assert json.loads(body) in ({"n": 1}, {"n": 2}) if name == "a" else isinstance(json.loads(body), int)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"format": {"type": "qwen_xml_parameter", "json_schema": {}}}, "qwen_xml_parameter"),
        ({"format": CALL | {"style": "qwen_xml"}}, "qwen_xml"),
        ({"format": TEXT | {"max_tokens": 3}}, "max_tokens"),
        ({"format": sequence(TEXT, CALL)}, "free text must come last"),
        ({"format": tag("<", {"type": "json_schema", "json_schema": {"contains": 1}}, ">")}, "contains"),
        (legacy("<a>", "</a>", "<b"), "no trigger"),
        (legacy("<a>", "</a>", ""), "triggers"),
        ({}, "format"),
    ],
)
def test_refusals(grammars, source, cause):
    assert cause in grammars.refusal("structural_tag", source)


def test_too_many_tags_are_refused_by_name(grammars):
    tags = [{"begin": f"<f={index}>", "schema": {}, "end": "</f>"} for index in range(1025)]
    assert "limit of 1024 tags" in grammars.refusal("structural_tag", {"triggers": ["<f="], "structures": tags})
