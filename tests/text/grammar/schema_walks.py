"""Random walks through the real matcher, one byte at a time, and a validator that shares no code with the server."""

import json
import random
from decimal import Decimal
from fractions import Fraction

import jsonschema
import regex

from headrace.core.constraint import Grammar
from headrace.core.errors import SchemaViolationError
from headrace.text.grammar.matcher import GrammarVocabulary

EOS = 256
_CLOSERS = (EOS, *b'"}],@.:>')
_PHRASES = (b' cat"', b'.txt"', b"a/b", b" b", b",ab", b"abc")  # what the unanchored patterns of these tests look for
_DIGITS = sum(1 << byte for byte in b"0123456789")
_EXPONENT = regex.compile(rb"\d[eE][+-]?\d$")


class ByteTokenizer:
    special_ids = frozenset([EOS])

    def token_bytes(self, token):
        return b"<eos>" if token == EOS else bytes([token])

    def token_text(self, token):
        return self.token_bytes(token).decode()

    def all_token_bytes(self, size):
        return list(map(self.token_bytes, range(size)))

    def encode(self, text, add_special_tokens):
        return list(text.encode())


_VOCABULARY = GrammarVocabulary(ByteTokenizer(), EOS + 1, [EOS])


def compiled(source, kind="json_schema"):
    return _VOCABULARY.compile(Grammar(kind, json.dumps(source)))


def outcome(grammar, text):
    """Returns whether the grammar accepts the text, or the message of the violation that it reports."""
    constraint = grammar.start()
    try:
        for token in (*text.encode(), EOS):
            if not int.from_bytes(constraint.mask(), "little") >> token & 1:
                return False
            constraint.advance(token)
    except SchemaViolationError as error:
        return error.message
    return True


def walks(grammar, count, seed=0):
    """Yields random outputs, each with the violation that was reported for it, if any. A dead end raises."""
    rng = random.Random(seed)
    for _ in range(count):
        constraint, text, violation, phrase = grammar.start(), bytearray(), None, []
        try:
            while True:
                mask = int.from_bytes(constraint.mask(), "little")
                if not phrase and len(text) > 30 and rng.random() < 0.2:
                    phrase = list(rng.choice(_PHRASES))
                token = phrase.pop(0) if phrase else EOS + 1
                if not mask >> token & 1:
                    token, phrase = _pick(rng, mask, text), []
                if constraint.advance(token):
                    break
                text.append(token)
                assert len(text) < 20_000, f"the walk does not end: {text[:200]}"
        except SchemaViolationError as error:
            violation = error.message
        yield text.decode(), violation


def _pick(rng, mask, text):
    """Prefers ASCII, and the longer the output gets, the bytes that end something. Exponents get one digit."""
    if _EXPONENT.search(text[-4:]):
        mask = mask & ~_DIGITS or mask
    closers = [token for token in _CLOSERS if mask >> token & 1]
    if closers and rng.random() < min(0.15 + len(text) / 200, 0.7):
        return rng.choice(closers)
    tokens = range(128 if mask & (2**128 - 1) and rng.random() < 0.97 else EOS + 1)
    return rng.choice([token for token in tokens if mask >> token & 1])


def _pattern(validator, pattern, instance, schema):
    """Reads the patterns of these tests as ECMA-262 does."""
    python = pattern.replace("[^]", r"[\s\S]").replace("$", r"\Z")
    if isinstance(instance, str) and not regex.search(python, instance, 0 if r"\p" in pattern else regex.ASCII):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _number(text):
    value = Fraction(Decimal(text))
    return int(value) if value.denominator == 1 else value


_Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": _pattern})
_OldValidator = jsonschema.validators.extend(jsonschema.Draft7Validator, {"pattern": _pattern})


def is_valid(schema, text):
    """Validates with exact arithmetic, and without formats."""
    source = json.dumps(schema)
    validator = _OldValidator if '"items": [' in source else _Validator
    return validator(json.loads(source, parse_float=_number)).is_valid(json.loads(text, parse_float=_number))
