"""Flattens the tools of a Responses request into the list of functions that chat templates read.

A request may group its functions into named "namespaces". Chat templates have no such thing, so the model sees each of
those functions under the flat name `namespace.function`.
"""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from headrace.api.http.routes.conversation import function_tool
from headrace.core.errors import InvalidRequestError

logger = logging.getLogger(__name__)


class Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    tools: "list[Tool] | UnsetType" = UNSET  # the members, if this tool is a namespace
    external_web_access: bool | UnsetType | None = UNSET  # Only a web search tool has this field.


def flat_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def functions(tools: list[Tool]) -> list[dict[str, Any]]:
    return [
        function_tool(flat_name(namespace.name, tool.name), _description(namespace, tool), tool.parameters, tool.strict)
        for namespace, tool in _functions(tools)
    ]


def namespaced_names(tools: list[Tool]) -> dict[str, dict[str, str]]:
    """Maps the flat name that the model calls to the `namespace` and `name` fields of the reply."""
    return {
        flat_name(namespace.name, tool.name): {"namespace": namespace.name, "name": tool.name}
        for namespace, tool in _functions(tools)
        if namespace.name
    }


def _description(namespace: Tool, tool: Tool) -> str:
    """Returns the description that the model sees for a function.

    The namespace's description may be long, so it is put only before the description of the namespace's first function.
    """
    is_first = namespace.tools and tool is namespace.tools[0]
    return "\n".join(filter(None, (namespace.description if is_first else None, tool.description)))


def _functions(tools: list[Tool]) -> Iterator[tuple[Tool, Tool]]:
    """Yields a (namespace, function) pair for each function. A function outside any namespace gets an unnamed one."""
    for index, tool in enumerate(tools):
        # Codex always offers a web search tool, so rejecting it would reject every request from Codex. With external
        # access off, the tool could search only a cache, which this server lacks, so it is safe to leave out.
        if tool.type == "web_search" and tool.external_web_access is False:
            _warn_of_web_search()
            continue
        namespace = tool if tool.type == "namespace" else Tool("namespace", tools=[tool])
        for member in namespace.tools or ():
            if member.type != "function":
                message = f"tools[{index}] offers a tool of type {member.type[:80]!r}, but only functions work here."
                raise InvalidRequestError(message, "tools")
            yield namespace, member


@cache
def _warn_of_web_search() -> None:
    logger.warning("A request offers the hosted tool web_search. It is left out of this prompt and of later ones.")
