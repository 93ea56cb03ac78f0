"""Prepares a JSON Schema for llguidance, which refuses every keyword that it cannot enforce."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, Final

from headrace.text.grammar.budget import spend
from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.tree import JsonValue
from headrace.text.schemas import Schema, resolve

# The llguidance options for every schema. They replace any `x-guidance` options in the client's schema, because a
# client could otherwise tell llguidance to skip the keywords that it cannot enforce.
_OPTIONS: Final = {
    "whitespace_pattern": r" |\n[ \t]{0,40}",  # This allows the usual layouts, but no endless whitespace.
    "json_allowed_escapes": 'bfnrt"\\',  # With `\u`, a key could avoid matching its entry in `properties`.
}

SUBSCHEMA_KEYWORDS: Final = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)
SCHEMA_MAP_KEYWORDS: Final = ("properties", "patternProperties", "$defs", "definitions")

# These keywords are deleted. A `$schema` that names an old draft would switch newer keywords off. The other two
# constrain nothing, but hinder a recursive `$ref`.
_DROPPED: Final = ("$schema", "discriminator", "deprecated")

# With one of these values, a keyword rules nothing out, so it can be deleted.
_VACUOUS: Final[dict[str, tuple[object, ...]]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "format": ("password", "binary", "path", "file-path", "directory-path"),
}
_SCHEMA_BYTES: Final = 64  # the estimated size that each subschema adds to the translation
_MAX_PATH_CHARS: Final = 120
_UUID_VERSIONS: Final = tuple(f"uuid{version}" for version in range(1, 9))


def read_schema(document: object, subject: str = "the value") -> JsonValue:
    """Returns the grammar node for a JSON Schema. Modifies `document` in place."""
    if document is True:
        document = {}
    if not isinstance(document, dict):
        raise GrammarError("a schema must be a JSON object")
    for _, schema in subschemas(document):
        spend(_SCHEMA_BYTES)
        _check_constants(schema)
    normalize(document)
    return JsonValue(document | {"x-guidance": _OPTIONS})


def normalize(document: Schema) -> None:
    """Rewrites, in place, keywords that llguidance rejects into forms that are at least as strict."""
    schemas = [schema for _, schema in subschemas(document)]
    for schema in schemas:
        _simplify(schema)
    for schema in schemas:
        _one_of_to_any_of(schema, document)


def subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Yields the path and the contents of each subschema, outermost first. A long path keeps only its end.

    The caller may edit a subschema, because its children are looked up only after it has been yielded.
    """
    pending: deque[tuple[str, object]] = deque([("", root)])
    while pending:
        path, item = pending.popleft()
        path = path[-_MAX_PATH_CHARS:]
        if isinstance(item, list):
            pending += ((f"{path}/{index}", each) for index, each in enumerate(item))
        elif isinstance(item, dict):
            yield path, item
            pending += ((f"{path}/{key}", item[key]) for key in SUBSCHEMA_KEYWORDS if key in item)
            for key in SCHEMA_MAP_KEYWORDS:
                if isinstance(named := item.get(key), dict):
                    pending += ((f"{path}/{key}/{name}", each) for name, each in named.items())


def _check_constants(schema: Schema) -> None:
    """Rejects integers beyond 2^53: llguidance stores numbers as doubles, and would generate a nearby value."""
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
        # A UUID's 15th character is its version, and its 20th gives the variant.
        schema |= {"format": "uuid", "pattern": f"^.{{14}}{schema['format'][-1]}.{{4}}[89abAB]"}


def _one_of_to_any_of(schema: Schema, root: Schema) -> None:
    """Rewrites `oneOf` as `anyOf` if no value can match two branches, in which case both keywords mean the same.

    That holds if all branches differ in type, or if they have a *discriminator*: a property whose allowed values differ
    between all of them. The discriminator is then made a required property of each branch.
    """
    branches = schema.get("oneOf")
    if not isinstance(branches, list) or not branches or "anyOf" in schema:
        return
    targets = [resolve(branch, root) for branch in branches]
    if _types_differ(targets):
        schema["anyOf"] = schema.pop("oneOf")
    elif (discriminator := _discriminator(targets)) is not None:
        schema["anyOf"] = [
            _require_discriminator(discriminator, *pair, root)
            for pair in zip(schema.pop("oneOf"), targets, strict=True)
        ]


def _types_differ(branches: list[Any]) -> bool:
    types = (branch.get("type") for branch in branches if isinstance(branch, dict))
    return len({"number" if name == "integer" else name for name in types if isinstance(name, str)}) == len(branches)


def _require_discriminator(discriminator: str, branch: Schema, target: Schema, root: Schema) -> Schema:
    """Returns `branch` with the discriminator required. `target` is `branch` with any `$ref` resolved.

    A `$ref` is redirected to a stricter copy of `target`. Editing `target` would affect its other uses, and adding the
    requirement with `allOf` does not work for a recursive schema.
    """
    required = target.get("required", [])
    if discriminator in required:
        return branch
    stricter = target | {"required": [*required, discriminator]}
    if branch is target:
        return stricter
    copies = root.setdefault("$defs", {})
    if not isinstance(copies, dict):
        raise GrammarError("`$defs` must be an object")
    name = next(name for name in map("tagged{}".format, count(len(copies))) if name not in copies)
    copies[name] = stricter
    return branch | {"$ref": f"#/$defs/{name}"}


def _discriminator(branches: list[Any]) -> str | None:
    """Returns a property whose `const` or `enum` values differ between all the branches, or None if there is none."""
    for branch in branches:
        match branch:
            case {"type": "object", "properties": dict()} if isinstance(branch.get("required", []), list):
                continue
        return None
    for name in branches[0]["properties"]:
        values: list[str | int] = []
        for branch in branches:
            if not (branch_values := _discriminator_values(branch["properties"].get(name))):
                break
            values += branch_values
        else:
            if len(set(values)) == len(values):
                return str(name)
    return None


def _discriminator_values(schema: object) -> list[str | int]:
    match schema:
        case {"const": str(value) | int(value)}:
            return [value]
        case {"enum": list(values)} if all(isinstance(value, str | int) for value in values):
            return values
    return []
