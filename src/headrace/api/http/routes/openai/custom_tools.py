"""Maps OpenAI's `custom` tools, whose input is free text, to functions and back.

Chat templates know only functions. The model therefore sees a custom tool as a function with one string parameter,
and the client receives that string as the call's input.
"""

import json
import re
from typing import Any, Final

from headrace.api.http.routes.conversation import function_tool
from headrace.core.constraint import CUSTOM_INPUT, InputGrammar
from headrace.core.errors import InvalidRequestError

_PARAMETERS: Final = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [CUSTOM_INPUT],
}
_SYNTAX_NAMES: Final = {"lark": "Lark grammar", "regex": "regular expression"}

_OPENING: Final = re.compile(rf'\s*+\{{\s*+"{CUSTOM_INPUT}"\s*+:\s*+"')
# The whole characters at the start of a JSON string's body. A surrogate pair counts only when both halves are there.
_WHOLE_CHARACTERS: Final = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*+'
)
_MAX_PENDING_CHARS: Final = 64  # longer than the opening or any escape


def input_grammar(input_format: object, where: str) -> InputGrammar | None:
    """Parses a custom tool's `format`. Chat Completions nests the grammar's fields, and Responses does not."""
    match input_format:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(definition)} | {
            "type": "grammar",
            "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(definition)},
        }:
            return InputGrammar(syntax, definition)
    message = f"The `format` of {where} must be text, or a grammar with a `definition` and the syntax lark or regex."
    raise InvalidRequestError(message, "tools")


def custom_function(name: str, description: str | None, grammar: InputGrammar | None) -> dict[str, Any]:
    """Returns the function that the model sees. Enforcing a grammar does not teach it, so the description shows it."""
    rule = f"`{CUSTOM_INPUT}` must match this {_SYNTAX_NAMES[grammar.syntax]}:\n{grammar.definition}" if grammar else ""
    return function_tool(name, "\n\n".join(filter(None, (description, rule))), _PARAMETERS, strict=False)


def custom_arguments(text: str) -> dict[str, Any]:
    """Returns the arguments of the function call that stands for a custom call with this input."""
    return {CUSTOM_INPUT: text}


def custom_input(arguments: str) -> str:
    """Returns a custom call's input, given the JSON arguments that the model wrote.

    Without a grammar, nothing makes the model use the right parameter. If it wrote one string under another name, that
    string is the input. Any other arguments are passed on as JSON, for the tool to accept or to explain its refusal.
    """
    try:
        pairs = json.loads(arguments, object_pairs_hook=list)
    except (ValueError, RecursionError):
        return arguments
    texts = (value for key, value in pairs if isinstance(value, str) and (key == CUSTOM_INPUT or len(pairs) == 1))
    return next(texts, arguments).encode(errors="replace").decode()


class InputDecoder:
    """Decodes one custom call's input from the fragments of its JSON arguments, as they stream.

    The texts that `feed` and `finish` return add up to the `custom_input` of the whole arguments. If the arguments do
    not begin with the input, all of it comes from `finish`.
    """

    def __init__(self) -> None:
        self._pending = ""  # an unfinished opening or escape
        self._is_in_string = False
        self._has_stopped = False
        self._num_decoded = 0

    def feed(self, fragment: str) -> str:
        if self._has_stopped:
            return ""
        pending, text = self._pending + fragment, ""
        if not self._is_in_string and (opening := _OPENING.match(pending)):
            self._is_in_string, pending = True, pending[opening.end() :]
        if self._is_in_string and (body := _WHOLE_CHARACTERS.match(pending)):
            text, pending = json.loads(f'"{body[0]}"', strict=False), pending[body.end() :]
        self._pending, self._has_stopped = pending, len(pending) > _MAX_PENDING_CHARS
        self._num_decoded += len(text)
        return text

    def finish(self, arguments: str) -> str:
        """Returns the rest of the input, given the whole arguments of a valid call."""
        return custom_input(arguments)[self._num_decoded :]
