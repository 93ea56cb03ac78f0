"""Prepares a JSON Schema for llguidance, which refuses every keyword that it cannot enforce."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, Final

from headrace.text.grammar.budget import spend
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.tree import Json
from headrace.text.schemas import Schema, resolve

# These replace any options that the schema brings, one of which would skip unsupported keywords.
_OPTIONS: Final = {
    "whitespace_pattern": r" |\n[ \t]{0,40}",  # room for any usual layout, and none to loop in
    "json_allowed_escapes": 'bfnrt"\\',  # a key spelled with `\u` would dodge its entry in `properties`
}

HOLD_SCHEMAS: Final = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
NAME_SCHEMAS: Final = ("properties", "patternProperties", "$defs", "definitions")

# An old `$schema` would switch newer keywords off. The others constrain nothing, but hinder a recursive `$ref`.
_DROPPED: Final = ("$schema", "discriminator", "deprecated")

# Keywords with values that rule nothing out.
_VACUOUS: Final[dict[str, tuple[object, ...]]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "format": ("password", "binary", "path", "file-path", "directory-path"),
}
_SCHEMA_BYTES: Final = 64  # what each is likely to add to the translation
_MAX_PATH_CHARS: Final = 120
_UUID_VERSIONS: Final = tuple(f"uuid{version}" for version in range(1, 9))


def read_schema(document: object) -> Json:
    """Takes `document` over, and changes it."""
    if document is True:
        document = {}
    if not isinstance(document, dict):
        raise GrammarError("a schema must be a JSON object")
    for _, schema in subschemas(document):
        spend(_SCHEMA_BYTES)
        _check_constants(schema)
    normalize(document)
    return Json(document | {"x-guidance": _OPTIONS})


def normalize(document: Schema) -> None:
    """Rewrites in place what llguidance would refuse, where another spelling allows no more."""
    schemas = [schema for _, schema in subschemas(document)]
    for schema in schemas:
        _simplify(schema)
    for schema in schemas:
        _open_union(schema, document)


def subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Outer ones come first, each with the end of its path. The caller may change a schema before it is entered."""
    pending: deque[tuple[str, object]] = deque([("", root)])
    while pending:
        path, item = pending.popleft()
        path = path[-_MAX_PATH_CHARS:]
        if isinstance(item, list):
            pending += ((f"{path}/{index}", each) for index, each in enumerate(item))
        elif isinstance(item, dict):
            yield path, item
            pending += ((f"{path}/{key}", item[key]) for key in HOLD_SCHEMAS if key in item)
            for key in NAME_SCHEMAS:
                if isinstance(named := item.get(key), dict):
                    pending += ((f"{path}/{key}/{name}", each) for name, each in named.items())


def _check_constants(schema: Schema) -> None:
    """llguidance holds numbers as doubles, and would write a neighbour of these."""
    listed = schema.get("enum")
    for value in (schema.get("const"), *(listed if isinstance(listed, list) else ())):
        if isinstance(value, int) and abs(value) > 2**53:
            raise GrammarError("an integer in `const` or `enum` is beyond 2^53, and cannot be matched exactly")


def _simplify(schema: Schema) -> None:
    for keyword in _DROPPED:
        schema.pop(keyword, None)
    for keyword, values in _VACUOUS.items():
        if keyword in schema and schema[keyword] in values:
            del schema[keyword]
    if schema.get("format") in _UUID_VERSIONS and "pattern" not in schema:
        schema |= {"format": "uuid", "pattern": f"^.{{14}}{schema['format'][-1]}.{{4}}[89abAB]"}


def _open_union(schema: Schema, root: Schema) -> None:
    """`oneOf` is `anyOf` when the branches differ in type, or in a required property as in a discriminated union."""
    branches = schema.get("oneOf")
    if not isinstance(branches, list) or not branches or "anyOf" in schema:
        return
    targets = [resolve(branch, root) for branch in branches]
    if _types_differ(targets):
        schema["anyOf"] = schema.pop("oneOf")
    elif (tag := _tag(targets)) is not None:
        schema["anyOf"] = [_requiring(tag, *pair, root) for pair in zip(schema.pop("oneOf"), targets, strict=True)]


def _types_differ(branches: list[Any]) -> bool:
    types = (branch.get("type") for branch in branches if isinstance(branch, dict))
    return len({"number" if name == "integer" else name for name in types if isinstance(name, str)}) == len(branches)


def _requiring(tag: str, branch: Schema, target: Schema, root: Schema) -> Schema:
    """Refers to a stricter copy, since `target` may have other uses, and `allOf` cannot narrow a recursive one."""
    required = target.get("required", [])
    if tag in required:
        return branch
    stricter = target | {"required": [*required, tag]}
    if branch is target:
        return stricter
    copies = root.setdefault("$defs", {})
    if not isinstance(copies, dict):
        raise GrammarError("`$defs` must be an object")
    name = next(name for name in map("tagged{}".format, count(len(copies))) if name not in copies)
    copies[name] = stricter
    return branch | {"$ref": f"#/$defs/{name}"}


def _tag(branches: list[Any]) -> str | None:
    for branch in branches:
        match branch:
            case {"type": "object", "properties": dict()} if isinstance(branch.get("required", []), list):
                continue
        return None
    for name in branches[0]["properties"]:
        values: list[str | int] = []
        for branch in branches:
            if not (own := _tag_values(branch["properties"].get(name))):
                break
            values += own
        else:
            if len(set(values)) == len(values):
                return str(name)
    return None


def _tag_values(schema: object) -> list[str | int]:
    match schema:
        case {"const": str(value) | int(value)}:
            return [value]
        case {"enum": list(values)} if all(isinstance(value, str | int) for value in values):
            return values
    return []
