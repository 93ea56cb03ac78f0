import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.core.constraint import Thinking
from headrace.text.chat.formats.builtin import HARMONY
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import Reasoning, Text, ToolCall
from tests.support import parsing
from tests.support.markers import HARMONY_MARKERS

NEXT = "<|end|><|start|>assistant"
THINK, SAY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
TO_ADD = "<|channel|>commentary to=functions.add<|message|>"
ADD = ToolCall("add", '{"a": "<|end|>"}')


def parse(text, **options):
    return parsing.parse(text, "gpt-oss", **options)


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        (f"{THINK}Hm.{NEXT}{FINAL} 4\n<|return|>", [Reasoning("Hm."), Text(" 4\n")]),
        (f"{THINK}a{NEXT}{THINK}{NEXT}{THINK}b{NEXT}{SAY}c{NEXT}{FINAL}d", [Reasoning("a\n\nb"), Text("c\n\nd")]),
        (f"{SAY}Wait.{NEXT}{TO_ADD}{ADD.arguments}<|call|>", [Text("Wait."), ADD]),
        (f"{FINAL}Write <|end|> to end.", [Text("Write <|end|> to end.")]),
        ("  No header.", [Text("  No header.")]),
        ("<|channel|>final Yes", [Text("Yes")]),
        ("<|channel|>analysis to=python code<|message|>1+1", [Reasoning("to=python 1+1")]),
        (f'{TO_ADD}{{"a": }}', [Text('to=functions.add {"a": }')]),
        (f"{TO_ADD}[1]", [Text("to=functions.add [1]")]),
    ],
)
def test_messages(text, pieces):
    assert parse(text) == pieces


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get.time <|constrain|>json",
        "<|channel|>commentary to=functions.get.time<|constrain|>json",
        " to=functions.get.time<|channel|>commentary json",
        "<|channel|>analysis to=get.time<|channel|>commentary",
    ],
)
def test_a_recipient_may_stand_anywhere_in_the_header(header):
    assert parse(f"{header}<|message|> {{}}\n") == [ToolCall("get.time", "{}")]


def test_an_answer_that_is_cut_short_shows_no_header_and_no_half_call():
    header = "<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
    for end in range(len(header) - len("<|message|>")):
        assert parse(f"{THINK}Hm.<|end|>{header[:end]}", cut_short=True) == [Reasoning("Hm.")], header[:end]
    assert parse(header + '{"a"', cut_short=True) == [Text('to=functions.add {"a"')]


def test_an_open_message_goes_on_and_reasoning_may_stay_in_the_text():
    assert parse(f"Hm.{NEXT}{FINAL}4", thinking=Thinking(THINK, "<|end|>", begun=True), separate_reasoning=False) == [
        Text("Hm.\n\n4")
    ]


def test_text_is_not_held_back():
    assert create_parser(HARMONY, None, {}).feed(f"{FINAL}So") == [Text("So")]


PARTS = st.sampled_from([*HARMONY_MARKERS, NEXT, THINK, FINAL, TO_ADD, " to=", "add", "{}", '{"', " ", "<", "<|", "a"])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(PARTS, min_size=1, max_size=12), st.booleans())
def test_any_text_reads_the_same_however_it_is_split(parts, cut_short):
    text = "".join(parts)
    splits = parts, [text], [*text, ""]
    assert len({tuple(parsing.stream(chunks, "gpt-oss", cut_short=cut_short)) for chunks in splits}) == 1
