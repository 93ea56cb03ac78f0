"""Finds the functions that a Messages request offers: its `tools`, as its system messages have changed them."""

from typing import Any, Final

import msgspec
from msgspec import Struct

from headrace.api.http.routes.conversation import function_tool, unsupported_part
from headrace.api.http.routes.hosted_tools import log_left_out
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.parsing import convert

# The tools that Anthropic runs on its own servers. A tool's `type` is one of these, followed by a version.
_HOSTED: Final = ("advisor", "code_execution", "tool_search_tool", "web_fetch", "web_search")


class Tool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class OfferedTools:
    """The tools that the model may call after the messages that have been applied so far."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = list(tools)
        self._positions = {tool.name: index for index, tool in enumerate(tools)}
        self._removed: set[str] = set()

    def change(self, block: dict[str, Any], where: str) -> str:
        """Applies a `tool_addition` or `tool_removal` block, and returns a sentence that tells the model of it."""
        is_addition = block["type"] == "tool_addition"
        match block.get("tool"):
            case {"type": "tool_definition", "definition": dict(definition)} if is_addition:
                tool = convert(definition, Tool, InvalidRequestError)
                name = tool.name
                if self._positions.setdefault(name, len(self._tools)) == len(self._tools):
                    self._tools.append(tool)
                self._tools[self._positions[name]] = tool
            case {"type": "tool_reference", "name": str(name)}:
                if name not in self._positions:
                    raise InvalidRequestError(f"{where} names the tool {name[:80]!r}, which is not defined.", where)
            case other:
                raise unsupported_part(f"{where}.tool", other, "a tool_reference, or a tool_definition in an addition")
        if is_addition:
            self._removed.discard(name)
            return describe_available(name)
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def functions(self, forced_name: str | None) -> list[dict[str, Any]]:
        """Returns the tools in OpenAI's format, without the hosted ones.

        A request that has only hosted tools, or that forces one, is refused. Claude Code searches the web with such a
        request, and it would pass off whatever the model wrote as the results.
        """
        tools = [tool for tool in self._tools if tool.name not in self._removed]
        functions = [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in tools
            if tool.type in (None, "custom")
        ]
        for tool in tools:
            if tool.type is None or tool.type == "custom":
                continue
            hosted = next(filter(tool.type.startswith, _HOSTED), None)
            if hosted is None or not functions or tool.name == forced_name:
                message = f"The request needs the built-in tool {tool.type[:80]!r}, which this server lacks."
                raise InvalidRequestError(message, "tools")
            log_left_out(hosted)
        return functions


def describe_available(name: str) -> str:
    """Returns the text of a reference to a tool. The prompt lists the tool itself with the others."""
    return f"The tool {name} is available."


def describe_hosted_result(content: object) -> str:
    """Returns a hosted tool's result as JSON, without the pages' text, which only Anthropic can decrypt."""
    if isinstance(content, list):
        content = [
            {key: value for key, value in each.items() if key != "encrypted_content"}
            if isinstance(each, dict)
            else each
            for each in content
        ]
    return msgspec.json.encode(content).decode()
