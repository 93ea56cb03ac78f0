"""What both grammars and parsers need to know of a JSON Schema. It may be invalid in any way."""

from typing import Any, Final
from urllib.parse import unquote

Schema = dict[str, Any]

JSON_TYPES: Final = ("array", "boolean", "integer", "null", "number", "object", "string")
_NAMES: Final = {list: "array", bool: "boolean", int: "integer", float: "number", dict: "object", str: "string"}


def resolve(schema: Any, root: Schema) -> Any:
    """What a local `$ref` points to, which may be None. Any other schema is returned as it is."""
    match schema:
        case {"$ref": str(pointer)} if pointer.startswith("#/"):
            schema = root
            for step in unquote(pointer).split("/")[1:]:
                schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "null")


def possible_types(schema: object, root: Schema) -> set[str]:
    """Of the values that the schema allows, and perhaps more."""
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
