"""Pins the output of Python's private `re._parser`, so that a Python which changes it fails here."""

import re

import pytest

from headrace.text.grammar.python_regex import parse_regex

CHANGED = "this Python's `re._parser` differs; adapt text/grammar/python_regex.py"
A, B = ("LITERAL", ord("a")), ("LITERAL", ord("b"))

TREES = {
    "a[^b].": (A, ("NOT_LITERAL", ord("b")), ("ANY", None)),
    r"[^a0-9\W]": (("IN", (("NEGATE", None), A, ("RANGE", (48, 57)), ("CATEGORY", "CATEGORY_NOT_WORD"))),),
    r"\d\s": (("IN", (("CATEGORY", "CATEGORY_DIGIT"),)), ("IN", (("CATEGORY", "CATEGORY_SPACE"),))),
    "ab|ba|": (("BRANCH", ((A, B), (B, A), ())),),
    "(a)(?i-s:b)": (("SUBPATTERN", (0, 0, (A,))), ("SUBPATTERN", (re.IGNORECASE, re.DOTALL, (B,)))),
    "a{2,5}b+?": (("MAX_REPEAT", (2, 5, (A,))), ("MIN_REPEAT", (1, None, (B,)))),
    r"^\A": (("AT", "AT_BEGINNING"), ("AT", "AT_BEGINNING_STRING")),
    r"\b$\Z": (("AT", "AT_BOUNDARY"), ("AT", "AT_END"), ("AT", "AT_END_STRING")),
    "(?=a)(?<!b)": (("ASSERT", None), ("ASSERT_NOT", None)),
    r"(a)\1(?(1)b)": (("SUBPATTERN", (0, 0, (A,))), ("GROUPREF", None), ("GROUPREF_EXISTS", None)),
    "(?>a)b*+": (("ATOMIC_GROUP", None), ("POSSESSIVE_REPEAT", None)),
}


@pytest.mark.parametrize(("pattern", "tree"), TREES.items())
def test_each_construct_parses_to_the_expected_tree(pattern, tree):
    assert parse_regex(pattern) == (tree, re.UNICODE), CHANGED


def test_global_flags_are_returned():
    assert parse_regex("(?ai)a") == ((A,), re.ASCII | re.IGNORECASE), CHANGED
