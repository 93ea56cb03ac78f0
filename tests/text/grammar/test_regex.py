import re

import pytest

PATTERNS = {
    r"^(yes|no)$": ["yes", "no"],
    r"^a$|^b\Z": ["a", "b"],
    r"\d{3}-\d{,4}": ["555-1234", "555-"],
    r"\w+@\w+\.(com|org)": ["zoë_1@例え.org"],
    r"[^\d\s]{1,5}\S\D\W": ["ab!x?"],
    r"(é|日本語|😀){1,3}": ["é😀日本語"],
    r"(?i)hello [^a-y]": ["HeLLo Z"],
    r"(?P<path>\/[a-z]+?)+\<\>": ["/usr/bin<>"],
    r'"[^"\\]{0,9}"\n.': ['"a b"\nx'],
    r"[a&~\-\]]+{}": ["a&~-]{}"],
    r"(?x) a \  b  # comment": ["a b"],
    r"(a|)b{0}(?s:.)": ["\n", "ax"],
}


@pytest.mark.parametrize(("pattern", "examples"), PATTERNS.items())
def test_outputs_are_those_that_python_matches(grammars, pattern, examples):
    for text in grammars.walks("regex", pattern, count=6):
        assert re.fullmatch(pattern, text), text
    for text in examples:
        assert grammars.accepts("regex", pattern, text)


def test_digits_are_ascii_but_no_digit_is_a_non_digit(grammars):
    assert not any(grammars.accepts("regex", pattern, "\u0663") for pattern in (r"\d", r"\D", r"[^\d]"))


def test_a_special_token_is_not_text(grammars):
    assert not grammars.accepts("regex", ".*", "<|im_start|>")


def test_a_huge_count_costs_nothing(grammars):
    assert not grammars.accepts("regex", "a{1000000000}", "aaaa")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", "unterminated subpattern at position 0"),
        (r"(a)\1", "backreference"),
        ("(?=a)a", "lookahead"),
        (r"a\bb", "word boundary"),
        ("a^b", "anchor"),
        (r"[^\s\S]", "matches nothing"),
        ("a{99999999999999999999}", "too large"),
        ("a{4000000000}", "repetition count"),
        ("((.{1,1000}){1,1000}){1,1000}x", "too complex"),
        pytest.param("(" * 5000 + "a" + ")" * 5000, "nested", id="deep"),
    ],
)
def test_refusals(grammars, pattern, cause):
    assert cause in grammars.refusal("regex", pattern)
