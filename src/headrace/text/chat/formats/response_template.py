"""Converts the `response_template` in `tokenizer_config.json`, transformers' own description of a chat format.

Its delimiters may be regular expressions. They come with the checkpoint and could backtrack for ever, so they are never
run. They are read as literal text with named groups, which is all that a description can hold.
"""

import re
from typing import Any, Final, Literal

import msgspec
from msgspec import Struct

from headrace.text.chat.formats.description import (
    CallForm,
    ChatFormat,
    GemmaArguments,
    JsonArguments,
    JsonCall,
    OneOf,
    Part,
    PythonArguments,
    ReasoningFormat,
    Slot,
    TagArguments,
)

_MAX_DELIMITER_CHARS: Final = 500
_MAX_SPELLINGS: Final = 16
_REASONING_FIELDS: Final = ("reasoning_content", "thinking", "reasoning")
_ESCAPES: Final = {"n": "\n", "r": "\r", "t": "\t"}
_PATTERN_TOKEN: Final = re.compile(
    r"(?P<space>(?:\\s|\\n| )[*+?]\??|\\s)"
    r"|\(\?P<(?P<group>\w+)>(?:\\.|\[(?:\\.|[^\\\]])*+\]|[^\\()\[])*+\)"
    r"|\(\?:(?P<choices>(?:\\.|[^\\()]|\(\?=(?:\\.|[^\\()])*+\))*+)\)(?P<optional>\?)?"
    r"|(?P<literal>\\[^A-Za-z0-9]|\\[nrt]|[^\\()\[|*+?.^$])"
    r"|(?P<anchor>[$^])",
    re.DOTALL,
)
_CHOICE: Final = re.compile(r"(?:\\.|[^\\|])++", re.DOTALL)


class UnsupportedResponseTemplateError(Exception):
    """The `response_template` is malformed, or says something that a description cannot."""


class _ValueParser(Struct):
    name: str = "text"


class _ValueParsers(Struct):
    group: str
    parsers: dict[str, _ValueParser]


class _ContentArgs(Struct):
    string_delims: list[tuple[str, str]] = []
    tag_pattern: str = ""
    value_parser_by: _ValueParsers | None = None


class _Field(Struct):
    open: str | list[str] | None = None
    open_pattern: str | None = None
    close: str | list[str] | None = None
    close_pattern: str | None = None
    content: str = "text"
    content_args: _ContentArgs = msgspec.field(default_factory=_ContentArgs)
    repeats: bool = False
    transform: Any = None
    transform_each: bool = False


class _ResponseTemplate(Struct):
    fields: dict[str, _Field]
    version: Literal[1] = 1


def convert_response_template(entry: object) -> ChatFormat:
    try:
        fields = msgspec.convert(entry, _ResponseTemplate).fields
    except msgspec.ValidationError as error:
        raise UnsupportedResponseTemplateError(str(error)[:200]) from None
    reasoning = next((_reasoning(fields[name]) for name in _REASONING_FIELDS if name in fields), None)
    text = fields.get("content", _Field())
    starts = _spellings(text.open, text.open_pattern)
    return ChatFormat(
        reasoning=reasoning,
        calls=(_call_form(fields["tool_calls"]),) if "tool_calls" in fields else (),
        text_starts=starts,
        # The closers of a text that has no opener are the tokens that stop the model, which never reach the parser.
        text_ends=_spellings(text.close, text.close_pattern) if starts else (),
    )


def _reasoning(field: _Field) -> ReasoningFormat:
    starts, ends = _spellings(field.open, field.open_pattern), _spellings(field.close, field.close_pattern)
    if not starts or not ends:
        raise UnsupportedResponseTemplateError("its reasoning lacks an opener or a closer")
    return ReasoningFormat(starts[0], ends[0])


def _spellings(literals: str | list[str] | None, pattern: str | None) -> tuple[str, ...]:
    """Returns the ways to write a delimiter that has no groups."""
    spellings = [""]
    for part in _delimiter(literals, pattern, {}):
        choices = part.spellings if isinstance(part, OneOf) else (str(part),)
        spellings = [head + choice for head in spellings for choice in choices][:_MAX_SPELLINGS]
    return tuple(dict.fromkeys(filter(None, map(str.strip, spellings))))


def _call_form(field: _Field) -> CallForm:
    name, arguments = _transform_sources(field)
    slots = {name: Slot.NAME}
    opener = _delimiter(field.open, field.open_pattern, slots, Slot.ID)
    closer = _delimiter(field.close, field.close_pattern, slots, Slot.ID)
    if not opener or isinstance(opener[0], Slot):
        raise UnsupportedResponseTemplateError("its tool calls do not begin with a marker")
    call: tuple[Part, ...]
    if field.transform_each:
        call = (Slot.NAME, PythonArguments()) if field.content == "python-call-list" else (JsonCall(name, arguments),)
        start, end = _spellings(field.open, field.open_pattern), _spellings(field.close, field.close_pattern)
        return CallForm(call, f"{''.join(start[:1])}[", ", ", f"]{''.join(end[:1])}")
    if Slot.NAME in opener and arguments == "content":
        body = _arguments(field)
    elif field.content == "json" and name.startswith("content.") and arguments.startswith("content."):
        body = JsonCall(name.removeprefix("content."), arguments.removeprefix("content."))
    else:
        raise UnsupportedResponseTemplateError("its tool calls have no name before their arguments")
    return CallForm((*opener, body, *closer), separator="" if field.repeats else None)


def _transform_sources(field: _Field) -> tuple[str, str]:
    """Returns the placeholders from which the field's `transform` takes a call's name and its arguments."""
    match field.transform:
        case {"function": "{content}"} if not field.transform_each:
            return "content.name", "content.arguments"
        case {"function": {"name": str(name), "arguments": str(arguments)}}:
            return name.strip("{}"), arguments.strip("{}")
    raise UnsupportedResponseTemplateError("its `transform` of tool calls gives no name and arguments")


def _arguments(field: _Field) -> Part:
    options = field.content_args
    match field.content, options.string_delims:
        case "json", []:
            return JsonArguments()
        case "json", [(quote, closing)] if quote == closing and quote.strip():
            return GemmaArguments(quote)
        case "xml-inline", _:
            return _tags(options)
    raise UnsupportedResponseTemplateError(f"its arguments are in an unsupported syntax, {field.content[:40]!r}")


def _tags(options: _ContentArgs) -> TagArguments:
    slots, by = {"key": Slot.KEY, "value": Slot.VALUE}, options.value_parser_by
    read = _read_pattern(options.tag_pattern, slots | ({by.group: Slot.TYPE} if by else {}), None)
    parts: list[str | Slot] = []
    for index, each in enumerate(read):
        part = each.spellings[0] if isinstance(each, OneOf) else each
        # Optional whitespace beside a value is the line break that puts the value on a line of its own.
        if part == "" and Slot.VALUE in read[max(index - 1, 0) : index + 2]:
            part = "\n"
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    literals, between = parts[::2], parts[1::2]
    alternate = len(literals) > len(between) and all(isinstance(each, str) and each.strip() for each in literals)
    if not alternate or [each for each in between if each is not Slot.TYPE] != [Slot.KEY, Slot.VALUE]:
        raise UnsupportedResponseTemplateError("its `tag_pattern` is not a key and a value between markers")
    if by is None:
        return TagArguments(tuple(parts))
    string_type = next((word for word, parser in by.parsers.items() if parser.name == "text"), "string")
    others = [word for word in by.parsers if word != string_type]
    return TagArguments(tuple(parts), "", string_type, others[0] if len(others) == 1 else None)


def _delimiter(
    literals: str | list[str] | None, pattern: str | None, slots: dict[str, Slot], other: Slot | None = None
) -> list[str | Slot | OneOf]:
    if pattern is not None:
        return [part for part in _read_pattern(pattern, slots, other) if part != ""]
    spellings = [literals] if isinstance(literals, str) else literals or []
    if len(spellings) > _MAX_SPELLINGS or any(not 0 < len(each) <= _MAX_DELIMITER_CHARS for each in spellings):
        raise UnsupportedResponseTemplateError("a delimiter is empty or too long")
    return [OneOf(tuple(spellings))] if len(spellings) > 1 else list(spellings)


def _read_pattern(pattern: str, slots: dict[str, Slot], other: Slot | None) -> list[str | Slot | OneOf]:
    """Splits a regular expression into literals and slots. "" stands for optional whitespace.

    `slots` gives the slot of each named group, and `other` that of any other named group.
    """
    if len(pattern) > _MAX_DELIMITER_CHARS:
        raise UnsupportedResponseTemplateError("a pattern is too long")
    parts: list[str | Slot | OneOf] = []
    position = 0
    while position < len(pattern):
        token = _PATTERN_TOKEN.match(pattern, position)
        if token is None or (token["group"] and not slots.get(token["group"], other)):
            raise UnsupportedResponseTemplateError(f"the pattern {pattern[:80]!r} is more than text and named groups")
        position = token.end()
        if token["group"]:
            parts.append(slots.get(token["group"]) or other or "")
        elif token["choices"] is not None:
            parts.append(_one_of(token["choices"], optional=bool(token["optional"])))
        elif token["space"]:
            parts.append(" " if token["space"] in ("\\s", "\\s+", " +") else "")
        elif char := token["literal"]:
            char = _ESCAPES.get(char[1], char[1]) if len(char) > 1 else char
            if parts and isinstance(parts[-1], str) and parts[-1]:
                parts[-1] += char
            else:
                parts.append(char)
    return parts


def _one_of(choices: str, optional: bool) -> OneOf:
    # A lookahead only allows for a missing closer, which the parser recovers from anyway.
    written = [each for each in _CHOICE.findall(choices) if not each.startswith("(?=")]
    spellings = ["".join(map(str, _read_pattern(each, {}, None))) for each in written[:_MAX_SPELLINGS]]
    if not spellings:
        raise UnsupportedResponseTemplateError("a pattern has an empty group")
    return OneOf((*spellings, *([""] if optional else [])))
