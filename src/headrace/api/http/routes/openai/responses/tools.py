"""Flattens the tools of a Responses request into the list of functions that chat templates read.

A request may group its tools into named "namespaces". Chat templates have no such thing, so the model sees each of
those tools under the flat name `namespace.name`.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Final, Literal

from msgspec import UNSET, Struct, UnsetType

from headrace.api.http.routes.conversation import function_tool
from headrace.api.http.routes.hosted_tools import log_left_out
from headrace.api.http.routes.openai.custom_tools import custom_function, input_grammar
from headrace.api.http.routes.openai.responses.built_in_tools import (
    BuiltInKind,
    Environment,
    apply_patch_function,
    local_shell_function,
    shell_function,
)
from headrace.api.http.routes.openai.tool_choice import ToolChoice, tool_use
from headrace.core.constraint import InputGrammar
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import ToolUse
from headrace.service.protocol.limits import MAX_TOOL_NAME_CHARS
from headrace.utils.cancellation import check_cancelled

ToolKind = Literal["function", "custom"] | BuiltInKind

# A client runs these itself and expects the model to call them, so they are refused instead of being left out.
_COMPUTER_TOOLS: Final = ("computer", "computer_use_preview")


class Tool(Struct):
    """A tool as the request spells it."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | UnsetType | None = UNSET  # the input format of a custom tool
    tools: "list[Tool] | UnsetType" = UNSET  # the members of a namespace
    execution: str | UnsetType | None = UNSET  # whether the client or the server runs a `tool_search`
    environment: Environment | str | UnsetType | None = UNSET  # a string only for a computer tool

    @property
    def kind(self) -> ToolKind | None:
        """How the tool is called, or None if the model cannot call it."""
        match self.type:
            case "function" | "custom" | "local_shell" | "apply_patch":
                return self.type
            case "shell" if not isinstance(self.environment, Environment) or self.environment.type == "local":
                return self.type
            case "tool_search" if self.execution == "client":
                return self.type
        return None

    @property
    def is_hosted(self) -> bool:
        """Whether this is a built-in tool that OpenAI's servers would run, such as `web_search`.

        OpenAI keeps adding those, so they are not listed. None of them has a name, so a function with a misspelt type
        is not mistaken for one.
        """
        return self.kind is None and self.type not in ("namespace", *_COMPUTER_TOOLS) and not self.name


class OfferedTool(Struct, frozen=True):
    """A tool that the model can call."""

    kind: ToolKind
    namespace: str
    name: str
    function: dict[str, Any]  # what the chat template gets
    grammar: InputGrammar | None = None


class ToolSet:
    """The tools that a request offers, by flat name.

    They come from the request's `tools`, and then from the input items that load more. An item may repeat or redefine
    an earlier tool, and the last definition counts.
    """

    def __init__(self, tools: list[Tool], loaded: Iterable[tuple[str, list[Tool]]] = ()) -> None:
        self.by_name: dict[str, OfferedTool] = {}
        for name, tool in _flatten(tools, "tools"):
            if self.by_name.setdefault(name, tool) is not tool:
                raise InvalidRequestError(f"`tools` has two functions named {name[:80]!r}.", "tools")
        for where, more in loaded:
            self.by_name.update(_flatten(more, where))
        self._flat_names = {tool.name: name for name, tool in self.by_name.items()}
        self._flat_names |= {name: name for name in self.by_name}

    def functions(self) -> list[dict[str, Any]]:
        return [tool.function for tool in self.by_name.values()]

    def grammars(self) -> dict[str, InputGrammar]:
        return {name: tool.grammar for name, tool in self.by_name.items() if tool.grammar}

    def use(self, choice: ToolChoice, parallel: bool) -> ToolUse:
        """Parses `tool_choice`. A hosted tool may be one of the `allowed_tools`, but it cannot be forced."""
        match choice:
            case {"type": "allowed_tools", "tools": list(tools), **rest}:
                choice = {"type": "allowed_tools", "mode": rest.get("mode"), "tools": self._allowed(tools)}
            case {"type": str(kind)} if isinstance(choice, dict) and kind != "allowed_tools":
                if (chosen := self._as_function(choice)) is None:
                    message = f"`tool_choice` forces the built-in tool {kind[:80]!r}, which this server does not run."
                    raise InvalidRequestError(message, "tool_choice")
                choice = chosen
        return tool_use(choice, parallel)

    def _allowed(self, references: list[Any]) -> list[object]:
        allowed: list[object] = []
        namespaces: set[str] = set()
        for reference in references:
            match reference:
                case {"type": "namespace", "name": str(namespace)}:
                    namespaces.add(namespace)
                case {"type": str()}:
                    allowed += filter(None, [self._as_function(reference)])
                case _:
                    allowed.append(reference)
        return allowed + [_reference(name) for name, tool in self.by_name.items() if tool.namespace in namespaces]

    def _as_function(self, reference: dict[str, Any]) -> dict[str, Any] | None:
        """Rewrites a reference to a tool so that it names the function that the model sees. Hosted tools give None."""
        match reference:
            case {"type": "function" | "custom", "name": str(name)}:
                # OpenAI's `tool_choice` has no `namespace`, so a bare name also finds a tool inside one.
                flat = flat_name(reference.get("namespace"), name)
                return _reference(self._flat_names.get(flat, flat))
            case {"type": "function" | "custom"}:
                return reference
        return _reference(reference["type"]) if self._is_offered(reference["type"]) else None

    def _is_offered(self, kind: str) -> bool:
        return kind in self.by_name and self.by_name[kind].kind == kind


def flat_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def flat_names(tools: list[Tool], where: str) -> list[str]:
    return [name for name, _ in _flatten(tools, where)]


def _reference(name: str) -> dict[str, Any]:
    return {"type": "function", "name": name}


def _flatten(tools: list[Tool], field: str) -> Iterator[tuple[str, OfferedTool]]:
    for index, tool in enumerate(tools):
        where = f"{field}[{index}]"
        if tool.is_hosted:
            log_left_out(tool.type[:80])
            continue
        namespace = tool if tool.type == "namespace" else Tool("namespace", tools=[tool])
        if len(namespace.name) > MAX_TOOL_NAME_CHARS:  # Each member's flat name would copy it.
            raise InvalidRequestError(f"The name of {where} has more than {MAX_TOOL_NAME_CHARS} characters.", field)
        for position, member in enumerate(namespace.tools or ()):
            check_cancelled()
            # The namespace's description may be long, so only its first tool shows it.
            descriptions = (None if position else namespace.description, member.description)
            offered = _offer(member, namespace.name, "\n".join(filter(None, descriptions)), where)
            yield flat_name(offered.namespace, offered.name), offered


def _offer(tool: Tool, namespace: str, description: str, where: str) -> OfferedTool:
    name = flat_name(namespace, tool.name)
    match tool.kind:
        case "function":
            function = function_tool(name, description, tool.parameters, tool.strict)
            return OfferedTool("function", namespace, tool.name, function)
        case "custom":
            grammar = input_grammar(tool.format or None, where)
            return OfferedTool("custom", namespace, tool.name, custom_function(name, description, grammar), grammar)
        case "tool_search":
            function = function_tool(tool.type, description, tool.parameters, strict=False)
            return OfferedTool("tool_search", "", tool.type, function)
        case "local_shell":
            return OfferedTool("local_shell", "", tool.type, local_shell_function())
        case "shell":
            skills = tool.environment.skills if isinstance(tool.environment, Environment) else None
            return OfferedTool("shell", "", tool.type, shell_function(skills))
        case "apply_patch":
            return OfferedTool("apply_patch", "", tool.type, apply_patch_function())
    message = f"{where} offers a tool of type {tool.type[:80]!r}, which this server does not support there."
    raise InvalidRequestError(message, "tools")
