import subprocess
import sys

import pytest

from headrace.core.constraint import Grammar
from headrace.core.errors import InvalidRequestError
from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.grammar import budget
from headrace.text.grammar.limits import MAX_CHARS, MAX_DEPTH, check_grammar
from headrace.text.grammar.tools import Function, ToolRules


def nested(depth):
    return '{"items":' * (depth - 1) + "{}" + "}" * (depth - 1)


@pytest.mark.parametrize("kind", MAX_CHARS)
def test_size(kind):
    check_grammar(Grammar(kind, "{}".ljust(MAX_CHARS[kind])))
    with pytest.raises(InvalidRequestError, match=f"`{kind}`.*the limit is {MAX_CHARS[kind]:,}"):
        check_grammar(Grammar(kind, "{}".ljust(MAX_CHARS[kind] + 1)))


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 90_000])
def test_depth(depth):
    with pytest.raises(InvalidRequestError, match="nested more than 100"):
        check_grammar(Grammar("json_schema", nested(depth)))


def test_the_deepest_schema_that_passes_also_compiles(grammars):
    assert grammars.accepts("json_schema", nested(MAX_DEPTH), "[[[1]]]")


def multiplying(count):
    """Grammars whose translations are far longer than they are."""
    names = [f"n{number}" for number in range(count)]
    tags = [{"type": "tag", "begin": f"<{name}", "content": {"type": "any_text"}, "end": ">"} for name in names]
    triggered = {"type": "triggered_tags", "triggers": [f"<{name}" for name in names], "tags": tags, "excludes": names}
    schema = {
        "properties": {name: {"$ref": "#/$defs/n0"} for name in names},
        "$defs": {name: {"const": 1} for name in names},
    }
    return {
        "regex": "".join(f"[\\w{chr(0xE000 + number)}]" for number in range(count)),
        "structural_tag": {"type": "structural_tag", "format": triggered},
        "tools": ToolRules(FORMATS["pythonic"], [Function("f", schema, True)], True, True).grammar().text,
    }


@pytest.mark.parametrize("kind", multiplying(0))
def test_a_translation_has_a_budget_of_memory(grammars, monkeypatch, kind):
    monkeypatch.setattr(budget, "MAX_BYTES", 1 << 20)
    assert grammars.start(kind, multiplying(3)[kind]).mask()
    assert "translating it takes more than 1 MiB" in grammars.refusal(kind, multiplying(500)[kind])


def test_a_lone_surrogate():
    with pytest.raises(InvalidRequestError, match="lone surrogate at character 1"):
        check_grammar(Grammar("regex", "a\ud800"))


def test_llguidance_is_not_loaded_before_a_grammar_arrives():
    code = "import sys, headrace.engine.launch, headrace.text.grammar.limits; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
