"""The tools of a Responses request, as the one flat list of functions that templates read."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from headrace.api.http.turns import function_tool
from headrace.core.errors import InvalidRequestError

logger = logging.getLogger(__name__)


class Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    tools: "list[Tool] | UnsetType" = UNSET  # of a namespace
    external_web_access: bool | UnsetType | None = UNSET  # of a web search


def flat_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def functions(tools: list[Tool]) -> list[dict[str, Any]]:
    return [
        function_tool(flat_name(space.name, tool.name), _description(space, tool), tool.parameters, tool.strict)
        for space, tool in _functions(tools)
    ]


def namespaced(tools: list[Tool]) -> dict[str, dict[str, str]]:
    """How a reply names each function of a namespace, by the name that the model calls."""
    return {
        flat_name(space.name, tool.name): {"namespace": space.name, "name": tool.name}
        for space, tool in _functions(tools)
        if space.name
    }


def _description(space: Tool, tool: Tool) -> str:
    """A namespace's own description may be long, so it goes only with its first function."""
    is_first = space.tools and tool is space.tools[0]
    return "\n".join(filter(None, (space.description if is_first else None, tool.description)))


def _functions(tools: list[Tool]) -> Iterator[tuple[Tool, Tool]]:
    """Each with its namespace, which may have no name."""
    for index, tool in enumerate(tools):
        # Codex always offers this search. It may read only the server's copy of the web, and here there is none.
        if tool.type == "web_search" and tool.external_web_access is False:
            _warn_of_web_search()
            continue
        space = tool if tool.type == "namespace" else Tool("namespace", tools=[tool])
        for member in space.tools or ():
            if member.type != "function":
                message = f"tools[{index}] offers a tool of type {member.type[:80]!r}, but only functions work here."
                raise InvalidRequestError(message, "tools")
            yield space, member


@cache
def _warn_of_web_search() -> None:
    logger.warning("A request offers the hosted tool web_search. It is left out of this prompt and of later ones.")
