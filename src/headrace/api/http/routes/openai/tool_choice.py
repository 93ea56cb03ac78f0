"""`tool_choice`, as Chat Completions and Responses spell it."""

from typing import Any

from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import ToolUse

ToolChoice = str | dict[str, Any]


def tool_use(choice: ToolChoice, parallel: bool) -> ToolUse:
    match choice:
        case "auto" | "none" | "required":
            return ToolUse(required=choice == "required", parallel=parallel)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": list(tools),
        }:
            return ToolUse(required=mode == "required", only=frozenset(map(_name, tools)), parallel=parallel)
    return ToolUse.forcing(_name(choice))


def _name(tool: object) -> str:
    match tool:
        case (
            {"function": {"name": str(name)}}
            | {"custom": {"name": str(name)}}
            | {"type": "function", "name": str(name)}
        ):
            return name
    raise InvalidRequestError(
        "`tool_choice` must be auto, none or required, name a tool, or list tools as allowed_tools.",
        "tool_choice",
    )
