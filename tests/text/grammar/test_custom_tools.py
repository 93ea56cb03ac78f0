"""The grammars of custom tools."""

import pytest

from headrace.core.constraint import InputGrammar
from headrace.core.errors import InvalidRequestError
from headrace.service.chat.tools import callable_functions
from headrace.service.protocol.call import Conversation
from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.grammar.tools import Function, ToolRules
from tests.text.grammar.call_grammars import CallGrammar

INPUT = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
# One format for each syntax of arguments, and each way to end a raw string.
SYNTAXES = ["hermes", "pythonic", "gemma4", "qwen3_coder", "glm47", "kimi_k3", "minimax-m3", "minicpm5"]
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "file " path LF line*
path: /(.+)/
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""
SCRIPT = "start: HEAD? CODE\nHEAD: /\\/\\/ .*\\n/\nCODE: /[\\s\\S]+/"
NESTED = 'start: "(" start* ")" | /[a-z"\\\\\\n]/'
NESTED_TEXT = 'start: "(" start* ")" | /`[^`]*`/'


def custom(definition, syntax="lark"):
    return [Function("f", INPUT, True, InputGrammar(syntax, definition))]


def calling(text):
    return "f", {"input": text}


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    ("definition", "allowed", "refused"),
    [
        (EDITS, ['BEGIN\nfile é\n+\t"a\\n" < \x1b\n-\nEND\n', "BEGIN\nfile a\nEND"], ["BEGIN\nEND", "END\n\n"]),
        (SCRIPT, ['// a\nb("\\")\n\n', " ", "\xa0}"], [""]),
        (NESTED, ['((a")(\\\n))'], ["(()", "A"]),
    ],
)
def test_the_input_matches_once_it_is_decoded(name, definition, allowed, refused):
    grammar = CallGrammar(FORMATS[name], custom(definition), special=definition is not EDITS, parallel=False)
    for text in allowed + refused:
        written = grammar.write(calling(text))
        if definition is NESTED and name == "minicpm5":  # A recursive grammar is enforced only outside CDATA.
            written = written.replace("<![CDATA[", "").replace("]]>", "")
        assert grammar.accepts(written) == (text in allowed), text
        assert text in refused or grammar.read(written) == [calling(text)]


@pytest.mark.parametrize("name", SYNTAXES)
def test_an_input_that_may_be_anything_cannot_swallow_the_end_of_the_call(name):
    grammar = CallGrammar(FORMATS[name], custom(SCRIPT), parallel=False)
    assert not grammar.accepts(grammar.write(calling("a")) * 2)
    for text in grammar.walks(4):
        ((_, arguments),) = grammar.read(text)
        assert arguments.keys() == {"input"} and arguments["input"], text


@pytest.mark.parametrize("name", ["hermes", "pythonic", "qwen3_coder", "glm47"])
def test_a_terminal_does_not_take_the_start_of_an_escape_or_of_the_closing_tag(name):
    definition = (
        'start: (LINES | WORD | "\\"" | "(" start ")")+\nLINES: "#" /\\r?\\n/+\nWORD: /[a-z\\t]+/\n%ignore /[ \\n]+/'
    )
    grammar = CallGrammar(FORMATS[name], custom(definition))
    for text in ['ab"c\t" "\n"', '(#\n\r\n")a\n', "#\n", "a "]:
        assert grammar.accepts(grammar.write(calling(text))), text
    for text in ["#a", "(a", "a\r"]:
        assert not grammar.accepts(grammar.write(calling(text))), text


def test_a_name_in_a_recursive_grammar_is_one_lexeme():
    """With a lexeme for each letter, a token mask inside a name would take longer than a request is allowed."""
    definition = 'start: NAME | "not" start | start "and" start\nNAME: /[a-z]+/\n%ignore " "'
    grammar = CallGrammar(FORMATS["hermes"], custom(definition))
    assert grammar.accepts(grammar.write(calling("not nothing and android")))
    assert not grammar.accepts(grammar.write(calling("band c")))  # It is not read as `b and c`.


def test_a_terminal_that_takes_every_escape_stays_one_lexeme():
    """In pieces, a repeated terminal would be ambiguous, and each line would make the token masks slower."""
    grammar = CallGrammar(FORMATS["hermes"], custom('start: TEXT TEXT | "(" start ")" | TEXT "."\nTEXT: /[^().]+/'))
    assert grammar.accepts(grammar.write(calling('(a\n"b"\\.)'))) and not grammar.accepts(
        grammar.write(calling("a\nb"))
    )


@pytest.mark.parametrize("definition", ['start: /[^"ê]+/', 'start: /[^"ê]+/ | "\\"" start'])
def test_a_character_may_be_written_as_its_number(definition):
    grammar = CallGrammar(FORMATS["hermes"], custom(definition))
    call = '<tool_call>{"name": "f", "arguments": {"input": "%s"}}</tool_call>'
    text = call % r"S\u00e3o \u003C\u5317\ud83d\ude00\u001b"
    assert grammar.accepts(text) and grammar.read(text) == [calling("São <北😀\x1b")]
    for refused in (r"a\u00ea", r"a\u0022", r"\ud83d", r"\ude00"):
        assert not grammar.accepts(call % refused), refused


def test_a_long_cycle_of_rules_is_not_too_deep():
    definition = "".join(f'r{n}: "a" | "(" r{(n + 1) % 500} ")"\n' for n in range(500)) + "start: r0"
    grammar = CallGrammar(FORMATS["hermes"], custom(definition))
    assert grammar.accepts(grammar.write(calling("((a))")))


def test_a_recursive_grammar_that_could_write_a_closing_tag_is_enforced_in_json():
    grammar = CallGrammar(FORMATS["glm47"], custom(NESTED_TEXT))
    text = '<tool_call>f{"input": "(`</arg_value>`)"}</tool_call>'
    assert grammar.accepts(text) and grammar.read(text) == [calling("(`</arg_value>`)")]
    assert not grammar.accepts(text.replace(")", "")) and not grammar.accepts(grammar.write(calling("()")))


@pytest.mark.parametrize(
    ("syntax", "definition", "allowed", "refused"),
    [
        (
            "lark",
            '?start: a\n  | b // comment\n# comment\n!a.2: "x"i ["y"]\nb: "0".."3"~2..3',
            ["Xy", "x", "012"],
            ["0"],
        ),
        ("lark", 'start: "a"~2 "b"{1,} "\\x41\\u00e9\\n\\"\\d"', ['aabAé\n"\\d'], ["aab"]),
        ("lark", "start: /a.b/is", ["A\nB"], ["ab"]),
        ("lark", 'start: N ("+" N)*\nN: D D\n%import common.DIGIT -> D\n%ignore " "', [" 12 +  34 "], ["1 2"]),
        ("lark", "%import common (WS, CNAME, NUMBER)\n%ignore WS\nstart: CNAME NUMBER", ["a_1\n1.5e3"], ["1 1"]),
        ("lark", 'start: sum\nsum: sum "+" sum | /[0-9]+/', ["1+22+3"], ["1+"]),
        ("lark", 'start: "%ignore" "a"', ["%ignorea"], ["%ignore a"]),
        ("regex", r"\p{Lu}[\pL[:digit:]]+\P{L}", ["Éé1日!"], ["ée!", "Éee", "É-!"]),
        ("regex", r"[^\p{L}[:^ascii:]][]\\p][:x:]", ["1]x", "-p:"], ["a]x", "€]x"]),
        ("regex", r"^(?<n>\d\d)\x{41}\z", ["12A"], ["1A"]),
    ],
)
def test_the_syntax(syntax, definition, allowed, refused):
    grammar = CallGrammar(FORMATS["hermes"], custom(definition, syntax))
    for text in allowed + refused:
        assert grammar.accepts(grammar.write(calling(text))) == (text in allowed), text


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", "", "no rule named `start`"),
        ("lark", "start: a", "`a` is not defined"),
        ("lark", 'start: "a" start', "can never end"),
        ("lark", 'start: "a"\nstart: "b"', "on line 2, `start` is defined twice"),
        ("lark", 'start: ("a"', "a `)` is missing"),
        ("lark", 'start: "a" )', "`)` is out of place"),
        ("lark", 'start: "a', "a string is not closed"),
        ("lark", "start: /(?=a)/", "on line 1, lookahead"),
        ("lark", 'start: "z".."a"', "a range must"),
        ("lark", "start: <|im_end|>", "special tokens"),
        ("lark", "start: %json {}", "`%json` is not supported"),
        ("lark", "%import python.NAME", "only terminals of `common`"),
        ("lark", "%import common.NONE", "no terminal `NONE`"),
        ("lark", "start: " + "(" * 200, "nested more than"),
        ("lark", "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"\nstart: r0', "written out"),
        ("regex", "(", "missing )"),
        ("regex", r"\p{Han}", "`\\p{Han}` is neither"),
        ("regex", "[a-z&&[^aeiou]]", "`&&` between character classes"),
        pytest.param("lark", 'start: "' + '\\"' * 120_000, "a string is not closed", id="many quotes"),
    ],
)
def test_an_invalid_grammar_is_refused(grammars, syntax, definition, cause):
    rules = ToolRules(FORMATS["hermes"], custom(definition, syntax), required=False, parallel=True)
    message = grammars.refusal("tools", rules.grammar().text)
    assert "the grammar of `f` is invalid" in message and cause in message


def test_an_oversized_grammar_is_refused_before_it_is_read():
    tools = [{"type": "function", "function": {"name": "f", "parameters": INPUT}}]
    conversation = Conversation(messages=[], tools=tools, input_grammars={"f": InputGrammar("lark", "(" * 250_001)})
    with pytest.raises(InvalidRequestError, match="`f` has 250,001 characters, and the limit is 250,000"):
        callable_functions(conversation)
