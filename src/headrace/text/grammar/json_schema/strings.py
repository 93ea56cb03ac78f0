"""Combines the keywords that constrain a string into regular expressions that llguidance can follow."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Final

import re2

from headrace.text.grammar.budget import TooCostlyError, is_simplifying, spend
from headrace.text.grammar.json_schema.automaton import ALPHABET, UNWRITABLE, Automaton, Term
from headrace.text.grammar.json_schema.cases import EXCLUDED, NOT_PATTERN, Case
from headrace.text.grammar.json_schema.formats import FORMAT_PATTERNS
from headrace.text.grammar.json_schema.patterns import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    END,
    START,
    Anchor,
    Backreference,
    Choice,
    Group,
    Lookaround,
    NamedClass,
    Pattern,
    Repeat,
    Sequence,
    literal,
    parse_pattern,
    walk,
    whole,
    without,
    write_members,
    write_pattern,
)
from headrace.text.grammar.tree import Chars
from headrace.text.schemas import Schema

NOTHING: Final = Chars(())

_MAX_LENGTH: Final = 2**31 - 1  # llguidance counts characters in 32 bits, and no context is this long.
_UNWRITABLE_CHARS: Final = frozenset(chr(code) for low, high in UNWRITABLE for code in range(low, high + 1))
_RE2_OPTIONS: Final = re2.Options()
_RE2_OPTIONS.log_errors = False


class StringRules:
    """The conditions that a case puts on a string, apart from `enum`.

    `expressions` are ordinary regular expressions, all of which the whole string must match. Unless `is_exact`, they
    allow more than the case does.
    """

    def __init__(self, case: Case) -> None:
        self.min_length: int = min(max((part.get("minLength", 0) for part in case), default=0), _MAX_LENGTH)
        max_length: int = min((part.get("maxLength", _MAX_LENGTH) for part in case), default=_MAX_LENGTH)
        self.max_length = max_length if max_length < _MAX_LENGTH else None
        self.is_exact = True
        self.expressions = [self._expression(part) for term in _terms(case) for part in _split(term)]

    @property
    def with_length(self) -> list[Pattern]:
        """The expressions, and one more for the length if that is limited."""
        is_limited = self.min_length or self.max_length is not None
        return [*self.expressions, *([Repeat(ANY_CHAR, self.min_length, self.max_length)] if is_limited else [])]

    @cached_property
    def schema(self) -> Schema | None:
        """The schema for llguidance, or None if no string fits. Reading this may clear `is_exact`."""
        expressions = [restrict_to_alphabet(each) for each in self.expressions]
        if NOTHING in expressions or (self.max_length is not None and self.max_length < self.min_length):
            return None
        lengths = {"minLength": self.min_length or None, "maxLength": self.max_length}
        if len(self.with_length) > 1:
            if is_simplifying():
                self.is_exact, expressions, lengths = False, expressions[:1], {}
            with suppress(TooCostlyError):  # llguidance makes the same test, but cannot always act on the result.
                if Automaton([Term(whole(each)) for each in expressions]).is_empty(self.min_length, self.max_length):
                    return None
        schema: Schema = {"type": "string", "allOf": [{"pattern": write_pattern(whole(each))} for each in expressions]}
        return schema | {keyword: length for keyword, length in lengths.items() if length is not None}

    def allows(self, text: str) -> bool:
        """Returns whether the text fits. If that cannot be decided, returns True and clears `is_exact`."""
        if len(text) < self.min_length or (self.max_length is not None and len(text) > self.max_length):
            return False
        spend(len(self.expressions) * (len(text) + 16))
        return all(each.fullmatch(text) for each in self._compiled)

    @cached_property
    def _compiled(self) -> list["re2._Regexp"]:
        compiled = []
        for expression in self.expressions:
            try:
                compiled.append(re2.compile(write_pattern(expression), _RE2_OPTIONS))
            except re2.error:  # RE2 knows fewer class names than Rust does, and counts only to 1,000.
                self.is_exact = False
        return compiled

    def _expression(self, term: Term) -> Pattern:
        with suppress(TooCostlyError):
            expression = intersection([term])
            # The automaton finds no word boundary beside a letter outside ASCII, where Pydantic does.
            if expression is not NOTHING or Anchor(r"\b") not in walk(term.pattern):
                return expression
        self.is_exact = False
        return ANY_TEXT if term.negated else _without_assertions(_padded(term.pattern))


def is_writable(text: str) -> bool:
    return _UNWRITABLE_CHARS.isdisjoint(text)


def other_than(texts: list[str]) -> Term:
    spend(sum(map(len, texts)) * 128)
    return Term(whole(Choice([literal(text) for text in texts])), negated=True)


def intersection(terms: list[Term]) -> Pattern:
    """Returns an ordinary expression for the whole strings that satisfy every term. May raise `TooCostlyError`."""
    if len(terms) == 1 and not terms[0].negated and _is_ordinary(padded := _padded(terms[0].pattern)):
        return padded
    if is_simplifying():
        raise TooCostlyError
    return Automaton(terms).expression() or NOTHING


def restrict_to_alphabet(expression: Pattern) -> Pattern:
    """Removes the characters that a string cannot hold, which would lead into a dead end. May return `NOTHING`."""
    match expression:
        case Chars():
            return Chars(without(expression.ranges, UNWRITABLE))
        case NamedClass(text=text):
            members = text.removeprefix("(?i:").removesuffix(")")
            restricted = f"[{members}&&[{write_members(ALPHABET)}]]"
            return NamedClass(restricted if members == text else f"(?i:{restricted})")
        case Group():
            return restrict_to_alphabet(expression.body)
        case Repeat():
            if (body := restrict_to_alphabet(expression.body)) == NOTHING:
                return NOTHING if expression.min_count else EMPTY
            return Repeat(body, expression.min_count, expression.max_count)
        case Sequence():
            items = list(map(restrict_to_alphabet, expression.items))
            return NOTHING if NOTHING in items else Sequence(items)
        case Choice():
            items = [item for item in map(restrict_to_alphabet, expression.items) if item != NOTHING]
            return Choice(items) if items else NOTHING
    raise AssertionError(expression)


def _terms(case: Case) -> Iterator[Term]:
    patterns = [part["pattern"] for part in case if "pattern" in part]
    patterns += (FORMAT_PATTERNS[part["format"]] for part in case if "format" in part)
    yield from (Term(parse_pattern(pattern)) for pattern in dict.fromkeys(patterns))
    yield from (Term(parse_pattern(part[NOT_PATTERN]), negated=True) for part in case if NOT_PATTERN in part)
    if excluded := [value for part in case for value in part.get(EXCLUDED, ()) if isinstance(value, str)]:
        yield other_than(excluded)


def _split(term: Term) -> list[Term]:
    """Makes a term of each lookahead that follows the opening `^`, so that no automaton has to combine them."""
    match term:
        case Term(pattern=Sequence(items=[first, *rest]), negated=False) if first == START:
            terms = []
            for item in rest:
                if not isinstance(item, Lookaround) or item.behind:
                    break
                terms.append(Term(Sequence([START, item.body]), item.negated))
            return [Term(Sequence([START, *rest[len(terms) :]])), *terms]
    return [term]


def _is_ordinary(pattern: Pattern) -> bool:
    return not any(isinstance(part, Anchor | Lookaround | Backreference) for part in walk(pattern))


def _padded(pattern: Pattern) -> Pattern:
    """Returns a pattern for the whole string. It allows any text at each end that has no anchor."""
    return _pad(_pad(pattern, START), END)


def _pad(pattern: Pattern, anchor: Anchor) -> Pattern:
    match pattern:
        case Anchor() if pattern == anchor:
            return EMPTY
        case Sequence(items=[first, *rest]) if anchor == START:
            return Sequence([_pad(first, anchor), *rest])
        case Sequence(items=[*rest, last]):
            return Sequence([*rest, _pad(last, anchor)])
        case Choice() if anchor in walk(pattern):
            return Choice([_pad(item, anchor) for item in pattern.items])
        case Group():
            return _pad(pattern.body, anchor)
    return Sequence([ANY_TEXT, pattern] if anchor == START else [pattern, ANY_TEXT])


def _without_assertions(pattern: Pattern) -> Pattern:
    """Returns an ordinary expression that matches at least as much as the pattern."""
    match pattern:
        case Anchor() | Lookaround():
            return EMPTY
        case Backreference():
            return ANY_TEXT
        case Sequence() | Choice():
            return type(pattern)(list(map(_without_assertions, pattern.items)))
        case Repeat():
            return Repeat(_without_assertions(pattern.body), pattern.min_count, pattern.max_count)
        case Group():
            return _without_assertions(pattern.body)
    return pattern
