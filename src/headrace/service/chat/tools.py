"""Validates a conversation's tools, and builds the grammar that they and the chat format need."""

from typing import Any

from msgspec.structs import replace

from headrace.core.constraint import Grammar, InputGrammar
from headrace.core.errors import Field, InvalidRequestError
from headrace.service.protocol import limits
from headrace.service.protocol.call import Conversation, ToolUse
from headrace.service.protocol.limits import check_limit
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.parsers.values import NAME
from headrace.text.grammar.limits import MAX_CHARS, check_grammar
from headrace.text.grammar.tools import Function, ToolRules
from headrace.text.grammar.wrappers import answer_leads


def callable_functions(conversation: Conversation) -> list[Function]:
    """Validates the conversation's tools, and returns the functions that its `tool_choice` allows."""
    tools, use = conversation.tools or [], conversation.tool_use
    check_limit("tools", len(tools), limits.MAX_TOOLS, "tools")
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = _parse_function(tool, f"tools[{index}]")
        if input_grammar := conversation.input_grammars.get(function.name):
            function = _with_input_grammar(function, input_grammar)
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


def answer_grammar(
    chat_format: ChatFormat,
    functions: list[Function],
    use: ToolUse,
    asked: Grammar | None,
    *,
    in_text: bool = False,
    has_budget: bool = False,
) -> Grammar | None:
    """Returns the grammar for the output after the reasoning, or None if it needs none.

    `asked` is the request's own grammar. If it is a JSON Schema, it applies to an answer that calls no tool. `in_text`
    says that the prompt has begun the answer's text, and `has_budget` that the request limits its reasoning.
    """
    if chat_format.message_start and all(form.separator is None for form in chat_format.calls):
        use = replace(use, parallel=True)  # A call ends the turn, so a ban on parallel calls needs no grammar.
    is_constrained = use != ToolUse() or any(each.strict for each in functions)
    if asked and not (functions and (is_constrained or asked.kind == "json_schema")):
        return replace(asked, leads=answer_leads(chat_format, in_text), tails=chat_format.text_ends)
    if asked and asked.kind != "json_schema":
        conflicts = "strict or custom ", Field("tools"), ", a ", Field("tool_choice"), " or a ban on parallel calls."
        raise InvalidRequestError((Field(asked.kind), " cannot be combined with ", *conflicts))
    # In a series of messages, only a grammar keeps the model from getting around a budget with more reasoning.
    if not (asked or (functions and is_constrained) or (has_budget and chat_format.message_start)):
        return None
    # If calling a tool is optional, only a strict tool's arguments are constrained to its schema. Enforcing a schema
    # also forces the order of the keys.
    if not use.required:
        functions = [each if each.strict else replace(each, parameters={}) for each in functions]
    schema = asked.text if asked and not use.required else None
    grammar = ToolRules(chat_format, functions, use.required, use.parallel, schema, in_text).grammar()
    check_grammar(grammar)
    return grammar


def _with_input_grammar(function: Function, grammar: InputGrammar) -> Function:
    if (size := len(grammar.definition)) > (limit := MAX_CHARS["regex" if grammar.syntax == "regex" else "ebnf"]):
        raise _refuse(f"The grammar of `{function.name}` has {size:,} characters, and the limit is {limit:,}")
    return replace(function, strict=True, input_grammar=grammar)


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
    if not isinstance(parameters, dict) or (strict and parameters.get("type", "object") != "object"):
        raise _refuse(f"The parameters of {where} must be a JSON Schema of type object")
    if strict is not None and not isinstance(strict, bool):
        raise _refuse(f"`strict` of {where} must be true or false")
    return Function(name, parameters, bool(strict))


def _refuse(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{problem}.", "tools")
