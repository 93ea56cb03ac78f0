"""Parses a structural tag: free text, with constrained sections between markers.

A *format* is one node of the structural tag's JSON; `tag_formats.py` defines them. A *tag* is a format that puts its
content between a `begin` string and an `end` string. A *trigger* is a prefix of some `begin` strings: once the model
writes a trigger in free text, it must go on to write one of those tags.
"""

import re
from collections.abc import Mapping

import msgspec

from headrace.text.grammar import tag_formats as formats
from headrace.text.grammar.ebnf import read_ebnf
from headrace.text.grammar.limits import MAX_TAGS, GrammarError, parse_grammar_json
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.schema import read_schema
from headrace.text.grammar.tree import (
    Alternatives,
    Concat,
    FreeText,
    Node,
    Repeat,
    SpecialToken,
    choice,
    concat,
    literal,
)
from headrace.utils.cancellation import check_cancelled

# The strings of which one must come right after a format. Free text needs them to know where it ends. The empty string
# stands for the end of the output. None means that what follows is not a known string, so the format cannot end in free
# text.
_Ends = tuple[str, ...] | None


def read_structural_tag(document: object, special_tokens: Mapping[str, int]) -> Node:
    try:
        if isinstance(document, dict) and "structures" in document:
            root: formats.Format = msgspec.convert(document, formats.LegacyStructuralTag).format
        else:
            root = msgspec.convert(document, formats.StructuralTag).format
    except msgspec.ValidationError as error:
        raise GrammarError(str(error)) from None
    return _TagTranslator(MarkerBuilder(special_tokens)).read(root, ("",))


class MarkerBuilder:
    """Builds grammar nodes for markers: fixed strings, such as `<tool_call>`, that may contain special tokens."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_ids = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def marker(self, text: str) -> Node:
        """Returns a node for `text`. The model may write a special token in it as one id, or spell it out in text."""
        items: list[Node] = []
        for piece in filter(None, self._special.split(text)):
            token = self._special_ids.get(piece)
            items.append(literal(piece) if token is None else Alternatives([SpecialToken(token), literal(piece)]))
        return concat(items)

    def tokenized(self, text: str) -> Node:
        """Like `marker`, but a special token cannot be spelled out, so that no neighbouring text is taken for it."""
        pieces = filter(None, self._special.split(text))
        ids = self._special_ids
        return concat([SpecialToken(ids[piece]) if piece in ids else literal(piece) for piece in pieces])

    def has_special_token(self, text: str) -> bool:
        return bool(self._special.search(text))

    def text_until(
        self, excludes: tuple[str, ...], marker: str, trigger_length: int, matches: tuple[Node, ...] = ()
    ) -> Node:
        """Returns a node for free text without `excludes`, followed by `marker`. `matches` is as in `FreeText`.

        The free text ends as soon as the first `trigger_length` characters of the marker appear, and the rest of the
        marker must then follow.
        """
        triggered = FreeText(excludes, marker[:trigger_length], lazy=True, matches=matches)
        as_text = Concat([triggered, self.marker(marker[trigger_length:])])
        special = self._special.search(marker)
        if not special or special.start() >= trigger_length:
            return as_text
        # The trigger contains a special token. Free text cannot match that token's id, so it needs a branch of its own.
        text = FreeText(excludes, marker[: special.start()], matches=matches)
        return Alternatives(
            [as_text, Concat([text, SpecialToken(self._special_ids[special[0]]), self.marker(marker[special.end() :])])]
        )


class _TagTranslator:
    """Translates the formats of one structural tag into grammar nodes."""

    def __init__(self, markers: MarkerBuilder) -> None:
        self._marker = markers.marker
        self._text_until = markers.text_until
        self._num_tags = 0

    def read(self, fmt: formats.Format, ends: _Ends) -> Node:
        """Returns a node for `fmt` followed by one of `ends`.

        The two are built together, because a node for free text must know the string that ends it.
        """
        match fmt:
            case formats.AnyText():
                return self._text_until_end(fmt.excludes, ends)
            case formats.TriggeredTags():
                return self._triggered(fmt, ends)
            case formats.Sequence():
                return self._sequence(fmt.elements, ends)
            case formats.Or():
                return choice([self.read(element, ends) for element in fmt.elements])
            case formats.Maybe():
                return Alternatives([self.read(fmt.content, ends), self._end(ends)])
            case formats.Tag():
                return Concat([self._marker(fmt.begin), self._after_begin(fmt, ends)])
            case formats.ConstString():
                node = self._marker(fmt.value)
            case formats.JsonSchema(json_schema=schema):
                node = read_schema(parse_grammar_json(schema) if isinstance(schema, str) else schema)
            case formats.Regex():
                node = read_regex(fmt.pattern)
            case formats.Ebnf():
                node = read_ebnf(fmt.grammar)
            case formats.Star() | formats.Plus():
                node = Repeat(self.read(fmt.content, None), 1 if isinstance(fmt, formats.Plus) else 0, None)
            case formats.Times():
                node = Repeat(self.read(fmt.content, None), fmt.min, None if fmt.max < 0 else fmt.max)
            case formats.SeparatedTags():
                node = self._separated(fmt)
        return Concat([node, self._end(ends)])

    def _sequence(self, elements: list[formats.Format], ends: _Ends) -> Node:
        items: list[Node] = []
        pending = elements[::-1]
        while pending:
            element = pending.pop()
            if not pending:
                return concat([*items, self.read(element, ends)])
            # A constant string ends the element before it, which may be free text, so the two are built together.
            if isinstance(closer := pending[-1], formats.ConstString) and closer.value:
                items.append(self.read(element, (closer.value,)))
                pending.pop()
            else:
                items.append(self.read(element, None))
        return Concat([*items, self._end(ends)])

    def _after_begin(self, tag: formats.Tag, ends: _Ends) -> Node:
        """Returns a node for the tag's content and its end, followed by one of `ends`."""
        self._num_tags += 1
        if self._num_tags > MAX_TAGS:
            raise GrammarError(f"it has more than the limit of {MAX_TAGS} tags")
        tag_ends = (tag.end,) if isinstance(tag.end, str) else tuple(tag.end)
        if not any(tag_ends):
            return self.read(tag.content, ends)
        if all(tag_ends) or ends == ("",):
            return Concat([self.read(tag.content, tag_ends), self._end(ends)])
        return Concat([self.read(tag.content, None), self._end(tag_ends), self._end(ends)])

    def _separated(self, fmt: formats.SeparatedTags) -> Node:
        tags = tag = choice([self.read(each, None) for each in fmt.tags])
        if not fmt.stop_after_first:
            tags = Concat([tag, Repeat(Concat([self._marker(fmt.separator), tag]), 0, None)])
        return tags if fmt.at_least_one else Repeat(tags, 0, 1)

    def _triggered(self, fmt: formats.TriggeredTags, ends: _Ends) -> Node:
        triggers = [_trigger_of(tag, fmt.triggers) for tag in fmt.tags]
        # Forbid the free text to contain a trigger that begins no tag, because nothing could follow that trigger.
        excludes = (*fmt.excludes, *(each for each in fmt.triggers if not each.startswith(tuple(triggers))))
        without_text: list[Node] = []
        after_text: list[Node] = []
        for tag, trigger in zip(fmt.tags, triggers, strict=True):
            rest = self._after_begin(tag, None)
            without_text.append(Concat([self._marker(tag.begin), rest]))
            after_text.append(Concat([self._text_until(excludes, tag.begin, len(trigger)), rest]))
        first = choice(without_text if fmt.at_least_one else after_text)
        if fmt.stop_after_first:
            tagged = Concat([first, self._end(ends)])
            return tagged if fmt.at_least_one else Alternatives([tagged, self._text_until_end(excludes, ends)])
        more = Concat([Repeat(choice(after_text), 0, None), self._text_until_end(excludes, ends)])
        return Concat([first, more]) if fmt.at_least_one else more

    def _text_until_end(self, excludes: tuple[str, ...], ends: _Ends) -> Node:
        if ends is None:
            raise GrammarError("free text must come last, or right before a `const_string` or the `end` of its tag")
        return choice([self._text_until(excludes, end, len(end)) if end else FreeText(excludes) for end in ends])

    def _end(self, ends: _Ends) -> Node:
        return choice([self._marker(end) for end in ends or ("",)])


def _trigger_of(tag: formats.Tag, triggers: list[str]) -> str:
    check_cancelled()
    matching = [trigger for trigger in triggers if tag.begin.startswith(trigger)]
    if not matching:
        raise GrammarError(f"no trigger is a prefix of the `begin` {tag.begin[:80]!r}")
    return min(matching, key=len)
