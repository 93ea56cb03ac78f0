import itertools
import json
import random

import pytest

from headrace.core.errors import InvalidRequestError
from headrace.text.grammar import lexemes, matcher, trial
from headrace.text.grammar.ebnf import read_ebnf
from headrace.text.grammar.lark import to_lark

JSON = r"""
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\"" ws
number ::= "-"? ("0" | [1-9] [0-9]{0,5}) ("." [0-9]+)? ws
ws     ::= [ \t\n]*
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= a b\na ::= [0-9]+\nb ::= [0-9] "x"', "123x", "1x"),
        ('root ::= a b | "(" root ")"\na ::= [0-9]+\nb ::= [0-9] "x"', "(123x)", "(1x)"),
        ('root ::= "é"* "è" | "é"* tail\ntail ::= "ê" | "ê" tail', "ééêê", "éèê"),
        (r'root ::= "caf\u00e9" [\U0001F600-\U0001F602] "\x41\n\\"', "café😁A\n\\", "cafe😁A\n\\"),
        ('\ufeffroot ::= "a" # one\r\n  | "#" # two\r\n  | "c"\r\n', "#", "a#"),
        (r"root ::= [a\-z\]\^]+ [+-] [/^]", "a-z]^-/", "b-/"),
        (
            'root ::= item Item my-item my_item\nitem ::= "a" Item ::= "b" my-item ::= "c" my_item ::= "d"',
            "abcd",
            "aacd",
        ),
        ('root ::= start{2} "b"{1,} "c"{ 0 , 2 } .\nstart ::= "a"', "aabbcc!", "abb!"),
        ('root ::= root "+" [0-9] | [0-9] |', "1+2+3", "1+"),
        ('root ::= ("[" root "]"){2,3} | ""', "[][[][]][]", "[]"),
    ],
)
def test_the_dialect(grammars, grammar, good, bad):
    assert grammars.accepts("ebnf", grammar, good)
    assert not grammars.accepts("ebnf", grammar, bad)


def test_a_json_grammar_writes_json(grammars):
    assert all(isinstance(json.loads(text), dict) for text in grammars.walks("ebnf", JSON))
    assert grammars.accepts("ebnf", JSON, json.dumps({"a b": [1, -2.5, {"c": None}], "é": "\n"}, indent=2))


def test_repetitions_stay_in_the_lexer_where_that_is_safe():
    def parsed_repetitions(grammar):
        return [line for line in to_lark(read_ebnf(grammar)).splitlines() if line[0] == "r" and "{0,}" in line]

    assert not parsed_repetitions('root ::= "(" root ")" | [a-z]*')
    assert parsed_repetitions('root ::= "(" root "z" | [a-z]*')


def test_a_grammar_too_large_to_analyse_is_still_exact(grammars, monkeypatch):
    monkeypatch.setattr(lexemes, "_BUDGET", 0)
    assert grammars.accepts("ebnf", 'root ::= [0-9]+ [0-9] "y" | "(" root ")"', "(123y)")


LONGEST = 5


def random_expression(rng, depth):
    """Returns GBNF source, and a function from each rule's strings to the expression's, up to `LONGEST` letters."""

    def join(left, right):
        return {a + b for a in left for b in right if len(a + b) <= LONGEST}

    def star(strings):
        found = {""}
        for _ in range(LONGEST):
            found |= join(found, strings)
        return found

    kind = rng.choice(["series", "series", "choice", "*", "?"] if depth else ["text", "text", "class", "rule"])
    if kind == "text":
        text = "".join(rng.choices("abc", k=rng.randint(1, 3)))
        return f'"{text}"', lambda rules: {text}
    if kind == "class":
        return "[ab]", lambda rules: {"a", "b"}
    if kind == "rule":
        name = rng.choice(["root", "other"])
        return name, lambda rules: rules[name]
    (left, of_left), (right, of_right) = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    return {
        "series": (f"({left} {right})", lambda rules: join(of_left(rules), of_right(rules))),
        "choice": (f"({left} | {right})", lambda rules: of_left(rules) | of_right(rules)),
        "*": (f"({left}* {right})", lambda rules: join(star(of_left(rules)), of_right(rules))),
        "?": (f"({left} {right}?)", lambda rules: join(of_left(rules), of_right(rules) | {""})),
    }[kind]


def language(grammars, source):
    letters = {grammars.tokenizer.encode(letter)[0]: letter for letter in "abc"}
    constraint = grammars.start("ebnf", source)

    def explore(text):
        mask = constraint.mask()
        if mask[0] >> grammars.eos & 1:
            yield text
        for token, letter in letters.items():
            if len(text) < LONGEST and mask[token // 8] >> token % 8 & 1:
                constraint.advance(token)
                yield from explore(text + letter)
                constraint.roll_back(1)

    return set(explore(""))


@pytest.mark.parametrize("seed", range(60))
def test_the_language_is_exactly_the_grammars(grammars, seed):
    rng = random.Random(seed)
    bodies = {name: random_expression(rng, 3) for name in ("root", "other")}
    source = "\n".join(f'{name} ::= {body} | "c"' for name, (body, _) in bodies.items())
    strings, before = {name: set() for name in bodies}, None
    while strings != before:
        before, strings = strings, {name: of(strings) | {"c"} for name, (_, of) in bodies.items()}
    assert language(grammars, source) == strings["root"], source


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start ::= "a"', "no rule named `root`"),
        ("root ::= missing", "`missing` is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2, the rule `root` is defined twice"),
        ('root ::= "a" | loop\nloop ::= "b" loop', "`loop` can never end"),
        ('root ::= "a', "string is not closed"),
        ('root ::= ("a"', "`)` is missing"),
        ('root ::= "a")', "`)` is out of place"),
        ('root: "a"', "out of place"),
        (r"root ::= [\d]", r"`\d` is not a known escape"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "wrong way round"),
        ('root ::= "a" (= "b")', "lookahead"),
        pytest.param("root ::= " + "(" * 5000, "nested", id="deep"),
    ],
)
def test_refusals(grammars, grammar, cause):
    assert cause in grammars.refusal("ebnf", grammar)


def test_a_grammar_that_explodes_is_refused(grammars, monkeypatch):
    monkeypatch.setattr(trial, "CPU_SECONDS", 1)
    doubling = "".join(f"r{level} ::= r{level + 1} r{level + 1}\n" for level in range(60))
    assert "too much time or memory" in grammars.refusal("ebnf", f'root ::= r0\n{doubling}r60 ::= "ab"')


def test_thousands_of_alternatives(grammars):
    words = " | ".join(f'"w{number}"' for number in range(3000))
    assert grammars.accepts("ebnf", f'root ::= word | word " " root\nword ::= {words}', "w29 w2999 w0")


def test_a_very_ambiguous_grammar_fails_its_request_before_it_stalls_the_rest(grammars):
    constraint = grammars.start("ebnf", 'root ::= root root | [a-z ] | ""')
    with pytest.raises(InvalidRequestError, match="too ambiguous"):
        for token in itertools.islice(itertools.cycle(grammars.tokenizer.encode(" something")), 100):
            constraint.advance(token)


def test_slow_masks_use_up_an_allowance(grammars, monkeypatch):
    clock = itertools.count(step=0.11)
    monkeypatch.setattr(matcher.time, "thread_time", lambda: next(clock))
    assert grammars.accepts("ebnf", "root ::= [0-9]+", "12")
    with pytest.raises(InvalidRequestError, match="too ambiguous"):
        grammars.accepts("ebnf", "root ::= [0-9]+", "123")
