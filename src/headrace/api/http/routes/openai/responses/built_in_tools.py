"""The built-in tools that a client runs itself: `shell`, `local_shell`, `apply_patch` and `tool_search`.

OpenAI's models know these tools from their training, so a request names one without describing it. Other models get a
function of the same name. Each tool has its own kind of call item, which holds the arguments as an object.
"""

from typing import Any, Final, Literal

from msgspec import DecodeError, Struct
from msgspec.json import decode

from headrace.api.http.routes.conversation import function_tool
from headrace.api.http.routes.openai.responses.reply_types import FileChange, FileDeletion, ShellAction, ShellCommand

BuiltInKind = Literal["shell", "local_shell", "apply_patch", "tool_search"]

_STRING: Final = {"type": "string"}
_STRINGS: Final = {"type": "array", "items": _STRING, "minItems": 1}
_COUNT: Final = {"type": "integer", "minimum": 0}
_SHELL: Final = "Runs shell commands on the user's computer, in order. Each of `commands` is a whole command line."
_SKILLS: Final = "These skills are installed. To use one, first read the SKILL.md in its folder."
_LOCAL_SHELL: Final = "Runs a program on the user's computer. `command` is the program and its arguments."
_APPLY_PATCH: Final = (
    "Creates, updates or deletes one file. For create_file, `diff` has every line of the file, each after a `+`. For "
    "update_file, it has hunks without file headers or line numbers. A hunk begins with the line `@@`, and each "
    "further line begins with a space for context, `-` to remove it or `+` to add it. For delete_file, `diff` is empty."
)


class Skill(Struct):
    name: str
    description: str
    path: str


class Environment(Struct):
    """Where a `shell` tool runs. Any type but `local` is one of OpenAI's containers."""

    type: str
    skills: list[Skill] | None = None


def shell_function(skills: list[Skill] | None) -> dict[str, Any]:
    listed = [f"- {skill.name} ({skill.path}): {skill.description}" for skill in skills or ()]
    description = "\n".join([_SHELL, _SKILLS, *listed]) if listed else _SHELL
    return _function("shell", description, {"commands": _STRINGS}, timeout_ms=_COUNT, max_output_length=_COUNT)


def local_shell_function() -> dict[str, Any]:
    return _function("local_shell", _LOCAL_SHELL, {"command": _STRINGS}, working_directory=_STRING, timeout_ms=_COUNT)


def apply_patch_function() -> dict[str, Any]:
    operation = _STRING | {"enum": ["create_file", "update_file", "delete_file"]}
    return _function("apply_patch", _APPLY_PATCH, {"type": operation, "path": _STRING, "diff": _STRING})


def call_fields(kind: BuiltInKind, arguments: str) -> dict[str, Any]:
    """Returns the fields of a call item that hold the JSON arguments that the model wrote.

    Arguments of the wrong shape give an empty call. A client would drop a mistyped item unseen, whereas it answers an
    empty call with an error that the model can read.
    """
    match kind:
        case "shell":
            return {"action": {"commands": []} | _decode(arguments, ShellAction)}
        case "local_shell":
            return {"action": {"type": "exec", "command": [], "env": {}} | _decode(arguments, ShellCommand)}
        case "apply_patch":
            operation = _decode(arguments, FileDeletion) or _decode(arguments, FileChange)
            return {"operation": operation or {"type": "update_file", "path": "", "diff": ""}}
        case "tool_search":
            return {"execution": "client", "arguments": _decode(arguments, dict)}


def _function(name: str, description: str, required: dict[str, Any], **optional: object) -> dict[str, Any]:
    """The function is strict, because a call item has no place for arguments of another shape."""
    parameters = {"type": "object", "properties": required | optional, "required": list(required)}
    return function_tool(name, description, parameters | {"additionalProperties": False}, strict=True)


def _decode(arguments: str, shape: object) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = decode(arguments, type=shape)
    except (DecodeError, RecursionError):
        return {}
    return fields
