"""Rewrites tool definitions for a chat template that would fail on them, or that does not list tools at all."""

import json
from collections.abc import Callable
from typing import Any, Final

from headrace.text.chat.formats.description import CallForm
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.message import INSTRUCTION_ROLES, Message
from headrace.text.chat.parsers.pieces import ToolCall
from headrace.text.chat.roles import BLANK
from headrace.text.chat.tool_turns import RESULT_OPEN

Tool = dict[str, Any]
ToolRewrite = Callable[[Tool], Tool]

_INSTRUCTIONS: Final = """\
You can call these functions:

{functions}

To call one, write exactly this form:

{example}

Its result then comes back to you{wrapping}. If no function is needed, just answer."""
# Gemma 4's template skips a parameter that has one of these names, because it takes the name for a schema's keyword.
KEYWORD_NAMES: Final = ("description", "type", "properties", "required", "nullable")
_EXAMPLE: Final = ToolCall("function_name", '{"parameter": "value"}')


def describe_tools(messages: list[Message], tools: list[Tool], form: CallForm, wraps_results: bool) -> list[Message]:
    """Adds the tools' descriptions to the first message, or to a new user message if that one is an assistant's.

    The descriptions do not get a system message of their own. Such a message would displace the template's default
    system prompt, and some templates accept no system message at all.
    """
    text = _INSTRUCTIONS.format(
        functions="\n".join(_json(tool.get("function", tool)) for tool in tools),
        example=write_calls(form, [_EXAMPLE]),
        wrapping=f" inside {RESULT_OPEN} tags" if wraps_results else "",
    )
    first, *others = messages
    if first["role"] in INSTRUCTION_ROLES:
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if first["role"] == "user":
        return [first | {"content": f"{text}\n\n{first['content']}"}, *others]
    return [{"role": "user", "content": text}, *messages]


def with_disguised_names(value: Any) -> Any:
    """Appends `BLANK` to the name of each property, at any depth of the tools, that is one of `KEYWORD_NAMES`."""
    if not isinstance(value, dict):
        return list(map(with_disguised_names, value)) if isinstance(value, list) else value
    copy = {key: with_disguised_names(each) for key, each in value.items() if key != "properties"}
    if not isinstance(properties := value.get("properties"), dict):
        return value | copy
    copy["properties"] = {_disguised(name): with_disguised_names(each) for name, each in properties.items()}
    if isinstance(required := value.get("required"), list):
        copy["required"] = list(map(_disguised, required))
    return value | copy


def _disguised(name: Any) -> Any:
    return name + BLANK if name in KEYWORD_NAMES else name


def _unchanged(tool: Tool) -> Tool:
    return tool


def _completed(tool: Tool) -> Tool:
    """Fills in the optional fields that templates read without a check."""
    if not isinstance(function := tool.get("function"), dict):
        return tool
    parameters = _object(function.get("parameters"))
    properties = {name: _completed_property(schema) for name, schema in _object(parameters.get("properties")).items()}
    parameters = {"type": "object"} | parameters | {"properties": properties}
    parameters["required"] = parameters.get("required") or []
    function = function | {"description": function.get("description") or "", "parameters": parameters}
    return {"type": "function"} | tool | {"function": function}


def _completed_property(schema: object) -> dict[str, Any]:
    completed = _object(schema) | {"description": _object(schema).get("description") or ""}
    # gpt-oss's template concatenates the default of an `enum` or a `oneOf` as if it were a string.
    if not isinstance(completed.get("default", ""), str) and (completed.get("enum") or completed.get("oneOf")):
        completed["default"] = _json(completed["default"])
    return completed


def _schema_as_text(tool: Tool) -> Tool:
    """Moves the schema of the parameters into the description, where no template interprets it."""
    if not isinstance(function := tool.get("function"), dict):
        return tool
    schema = f"Its arguments follow this JSON Schema: {_json(function.get('parameters') or {})}"
    description = "\n".join(filter(None, (str(function.get("description") or ""), schema)))
    return _completed(tool | {"function": function | {"description": description, "parameters": {}}})


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


# The least invasive comes first. Each tool gets the first with which the template can render it.
TOOL_REWRITES: Final[tuple[ToolRewrite, ...]] = (_unchanged, _completed, _schema_as_text)
