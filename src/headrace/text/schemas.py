"""JSON Schema helpers that grammars and tool-call parsers share. They tolerate invalid schemas."""

from typing import Any, Final
from urllib.parse import unquote

Schema = dict[str, Any]

JSON_TYPES: Final = ("array", "boolean", "integer", "null", "number", "object", "string")
_JSON_TYPE_NAMES: Final = {
    list: "array",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    str: "string",
}


def resolve(schema: Any, root: Schema) -> Any:
    """Follows one `$ref` of the form `#/...` within `root`, and returns None if that pointer leads nowhere.

    Any other schema is returned unchanged, including one whose `$ref` is just `#`.
    """
    match schema:
        case {"$ref": str(pointer)} if pointer.startswith("#/"):
            schema = root
            for step in unquote(pointer).split("/")[1:]:
                # A JSON Pointer writes "/" as "~1", and "~" as "~0".
                schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema


def type_of(value: object) -> str:
    return _JSON_TYPE_NAMES.get(type(value), "null")


def possible_types(schema: object, root: Schema) -> set[str]:
    """Returns the JSON types that the schema allows. The set may be too large, but is never too small."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        match each:
            case {"enum": list(values)}:
                types.update(map(type_of, values))
            case {"const": value}:
                types.add(type_of(value))
            case {"type": named}:
                types.update(name for name in JSON_TYPES if name in (named if isinstance(named, list) else [named]))
            case {"$ref": _} if (target := resolve(each, root)) is not each:
                pending.append(target)
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
                pending += branches
            case _:
                return set(JSON_TYPES)
    return types | {"integer"} if "number" in types else types
