"""Compiles non-strict tools by dropping only the schema keywords that stop them from compiling.

Such a keyword is malformed, leaves no value possible, or does not fit the model's syntax for calls. A valid keyword
that a grammar merely cannot express never gets here, because `schema.py` has it checked on the finished value.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any, Final, Generic, NamedTuple, TypeVar

import msgspec

from headrace.text.grammar.json_schema.normal_form import SCHEMA_MAP_KEYWORDS, SUBSCHEMA_KEYWORDS, subschemas
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.tools import OPEN_ENDED, Function, ToolRules
from headrace.text.schemas import Schema

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_ATTEMPTS: Final = 100
_MAX_LOGGED: Final = 10

_ANNOTATIONS: Final = frozenset(("title", "description", "default", "examples", "$comment"))

# In JSON Schema, `additionalProperties` applies to the properties that `patternProperties` does not cover, and `items`
# to the items that `prefixItems` does not cover. If the keyword on the left is dropped, the keyword on the right must
# be dropped too, or it would start to constrain the properties or items that the dropped keyword described.
_COMPLEMENTS: Final = {"patternProperties": "additionalProperties", "prefixItems": "items"}


class _Keyword(NamedTuple):
    """One keyword of a tool's schema, which can be removed from its `parent` schema and put back."""

    tool: Function
    path: str
    parent: Schema
    key: str
    value: Any
    # Whether this is an entry of `properties` or a similar map, and not a true keyword. The entry's name must stay in
    # the map, so `remove` replaces its schema with `true`, which accepts any value.
    is_entry: bool = False

    def remove(self) -> None:
        if self.is_entry:
            self.parent[self.key] = True
        else:
            self.parent.pop(self.key, None)

    def restore(self) -> None:
        self.parent[self.key] = self.value


def compile_relaxed(text: str, compile_rules: Callable[[str], T], failure: GrammarError) -> T:
    """Compiles the serialized `ToolRules` in `text` without the keywords that cannot be enforced, and logs those.

    `failure` is the error from compiling the rules unchanged. It is raised again if there is no keyword to drop.
    """
    rules = msgspec.json.decode(text, type=ToolRules)
    candidates: list[_Keyword] = []
    for tool in rules.functions:
        if not tool.strict:
            # `read_tools` forbids unlisted keys unless the schema has one of the `OPEN_ENDED` keywords. Those keywords
            # may be dropped below, so allow unlisted keys explicitly.
            if OPEN_ENDED & tool.parameters.keys():
                tool.parameters.setdefault("additionalProperties", True)
            candidates += _keywords(tool)
    if not candidates:
        raise failure
    search = _KeywordSearch(lambda: compile_rules(rules.grammar().text), sorted(candidates, key=_outermost_first))
    compiled = search.run()
    _log(search.dropped)
    return compiled


class _KeywordSearch(Generic[T]):
    """Removes all keywords, then restores them by bisection to find those that cannot be compiled."""

    def __init__(self, compile_rules: Callable[[], T], keywords: list[_Keyword]) -> None:
        self.dropped: list[_Keyword] = []
        self._compile = compile_rules
        self._keywords = keywords
        self._attempts = 0

    def run(self) -> T:
        for keyword in self._keywords:
            keyword.remove()
        # If this fails too, the fault is in a strict tool or in the response schema, and the error goes to the client.
        self._last_compiled = self._compile()
        self._restore(self._keywords)
        return self._last_compiled

    def _restore(self, keywords: list[_Keyword]) -> None:
        """Puts back as many of `keywords` as will compile, and adds the others to `dropped`.

        All of them are tried together first. If that fails, each half is tried in turn.
        """
        self._attempts += 1
        for keyword in keywords:
            keyword.restore()
        for keyword in self.dropped:
            if keyword.key in _COMPLEMENTS and not keyword.is_entry:
                keyword.parent.pop(_COMPLEMENTS[keyword.key], None)
        try:
            self._last_compiled = self._compile()
            return
        except GrammarError as error:
            if self._attempts >= MAX_ATTEMPTS:
                raise GrammarError(f"too many keywords cannot be enforced, as in: {error}") from None
        for keyword in keywords:
            keyword.remove()
        if len(keywords) == 1:
            self.dropped += keywords
        else:
            self._restore(keywords[: len(keywords) // 2])
            self._restore(keywords[len(keywords) // 2 :])


def _keywords(tool: Function) -> Iterator[_Keyword]:
    for path, schema in subschemas(tool.parameters):
        for key, value in schema.items():
            is_schema_map = key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict)
            if key not in _ANNOTATIONS and (not is_schema_map or key in _COMPLEMENTS):
                yield _Keyword(tool, path, schema, key, value)
            if not is_schema_map:
                continue
            for name, entry in value.items():
                if not isinstance(entry, dict):
                    yield _Keyword(tool, f"{path}/{key}", value, name, entry, is_entry=True)


def _outermost_first(keyword: _Keyword) -> tuple[bool, ...]:
    """Returns a sort key that restores enclosing keywords first, so that none is blamed for a keyword nested in it."""
    return keyword.key not in _COMPLEMENTS, keyword.key not in SUBSCHEMA_KEYWORDS, keyword.key != "$ref"


def _log(relaxed: list[_Keyword]) -> None:
    names = [f"{each.tool.name[:80]}#{each.path}/{each.key[:80]}" for each in relaxed[:_MAX_LOGGED]]
    logger.warning(
        "Some keywords of tools that are not strict cannot be enforced; all others are",
        extra={"fields": {"count": len(relaxed), "keywords": names}},
    )
