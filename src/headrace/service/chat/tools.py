"""Validates a conversation's tools, and builds the grammar that its `tool_choice` needs."""

from typing import Any

from msgspec.structs import replace

from headrace.core.constraint import Grammar
from headrace.core.errors import Field, InvalidRequestError
from headrace.service.protocol import limits
from headrace.service.protocol.call import Conversation, ToolUse
from headrace.service.protocol.limits import check_limit
from headrace.text.chat.parsers.tool_formats import NAME, FormatName
from headrace.text.grammar.limits import check_grammar
from headrace.text.grammar.tools import Function, ToolRules


def callable_functions(conversation: Conversation) -> list[Function]:
    """Validates the conversation's tools, and returns the functions that its `tool_choice` allows."""
    tools, use = conversation.tools or [], conversation.tool_use
    check_limit("tools", len(tools), limits.MAX_TOOLS, "tools")
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = _parse_function(tool, f"tools[{index}]")
        function = replace(function, input_grammar=conversation.input_grammars.get(function.name))
        if functions.setdefault(function.name, function) is not function:
            raise InvalidRequestError((Field("tools"), f" has two functions named {function.name!r}."))
    for name in use.only or ():
        if name not in functions:
            raise InvalidRequestError(
                (Field("tool_choice"), f" names {name[:80]!r}, which is not in ", Field("tools"), ".")
            )
    allowed = [function for name, function in functions.items() if use.only is None or name in use.only]
    if use.required and not allowed:
        raise InvalidRequestError(
            (Field("tool_choice"), " requires a call, but there are no ", Field("tools"), " to call.")
        )
    return allowed


def tool_grammar(
    tool_format: FormatName, functions: list[Function], use: ToolUse, asked: Grammar | None
) -> Grammar | None:
    """Returns the grammar that enforces the tool options, or `asked` if they need none.

    `asked` is the request's own grammar. If it is a JSON Schema, it applies to an answer that calls no tool.
    """
    is_constrained = use != ToolUse() or any(function.strict for function in functions)
    if not functions or not (is_constrained or (asked and asked.kind == "json_schema")):
        return asked
    if asked and asked.kind != "json_schema":
        conflicts = "strict ", Field("tools"), ", a ", Field("tool_choice"), " or a ban on parallel calls."
        raise InvalidRequestError((Field(asked.kind), " cannot be combined with ", *conflicts))
    # If calling a tool is optional, only a strict tool's arguments are constrained to its schema. Enforcing a schema
    # also forces the order of the keys.
    if not use.required:
        functions = [each if each.strict else replace(each, parameters={}) for each in functions]
    schema = asked.text if asked and not use.required else None
    grammar = ToolRules(tool_format, functions, use.required, use.parallel, schema).grammar()
    check_grammar(grammar)
    return grammar


def _parse_function(tool: dict[str, Any], where: str) -> Function:
    if (kind := tool.get("type") or "function") != "function":
        raise _refuse(f"{where} has type {str(kind)[:80]!r}, but only functions are supported")
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise _refuse(f"{where} needs a function with a name")
    if not 0 < len(name) <= limits.MAX_TOOL_NAME_CHARS or not NAME.fullmatch(name):
        raise _refuse(
            f"The name of {where} must be 1 to {limits.MAX_TOOL_NAME_CHARS} letters, digits or any of _.:/$@-"
        )
    parameters, strict = function.get("parameters"), function.get("strict")
    if parameters is None:
        parameters = {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise _refuse(f"The parameters of {where} must be a JSON Schema of type object")
    if strict is not None and not isinstance(strict, bool):
        raise _refuse(f"`strict` of {where} must be true or false")
    return Function(name, parameters, bool(strict))


def _refuse(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{problem}.", "tools")
