"""Size limits and other checks on a grammar that need no compilation."""

from typing import Any, Final

import msgspec

from headrace.core.constraint import Grammar
from headrace.core.errors import Field, InvalidRequestError

_JSON_KINDS: Final = ("json_schema", "structural_tag", "tools")

MAX_CHARS: Final = {**dict.fromkeys(_JSON_KINDS, 1_000_000), "ebnf": 250_000, "regex": 100_000}
MAX_DEPTH: Final = 100
MAX_TAGS: Final = 1024  # the tags in one structural tag, which usually has one for each tool

TOO_DEEP: Final = f"it is nested more than {MAX_DEPTH} levels deep"


class GrammarError(Exception):
    """A grammar is invalid. The message is a clause, which `invalid_grammar` puts in a sentence."""


def invalid_grammar(field: str, cause: object) -> InvalidRequestError:
    return InvalidRequestError((Field(field), f" cannot be used: {cause}."))


def check_grammar(grammar: Grammar) -> None:
    """Checks a grammar's length, encoding and JSON syntax. Fast enough to run on the event loop."""
    if grammar.kind == "thinking_budget":  # A budget has no text to check.
        return
    if len(grammar.text) > (limit := MAX_CHARS[grammar.kind]):
        raise invalid_grammar(grammar.kind, f"it has {len(grammar.text):,} characters, and the limit is {limit:,}")
    try:
        grammar.text.encode()
        if grammar.kind in _JSON_KINDS:
            parse_grammar_json(grammar.text)
    except UnicodeEncodeError as error:
        raise invalid_grammar(grammar.kind, f"it has a lone surrogate at character {error.start}") from None
    except GrammarError as error:
        raise invalid_grammar(grammar.kind, error) from None


def parse_grammar_json(text: str) -> Any:
    """Parses JSON. Raises `GrammarError` if it is invalid, or nested more than `MAX_DEPTH` levels deep."""
    try:
        document = msgspec.json.decode(text.removeprefix("\ufeff"))
    except msgspec.DecodeError as error:
        raise GrammarError(str(error)) from None
    except RecursionError:
        raise GrammarError(TOO_DEEP) from None
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise GrammarError(TOO_DEEP)
    return document
