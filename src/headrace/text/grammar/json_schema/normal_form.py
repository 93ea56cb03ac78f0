"""Validates a JSON Schema of any draft, and copies it into a normal form with the same meaning.

The normal form follows draft 2020-12. It has no annotations, unknown keywords or unknown formats, and `const` is an
`enum` of one value. Every `$ref` has the form `#/$defs/N`, so no later step can be led to fetch a remote schema.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Final
from urllib.parse import unquote, urljoin

from headrace.text.grammar.budget import spend
from headrace.text.grammar.json_schema.cases import possible_types, value_key
from headrace.text.grammar.json_schema.formats import FORMAT_PATTERNS, LIBRARY_FORMATS
from headrace.text.grammar.json_schema.numbers import MAX_EXACT
from headrace.text.grammar.limits import GrammarError
from headrace.text.schemas import JSON_TYPES, Schema

_ONE_SCHEMA: Final = frozenset(
    """
    additionalProperties contains else if items not propertyNames then unevaluatedItems unevaluatedProperties
    """.split()  # noqa: SIM905
)
_SCHEMA_LISTS: Final = frozenset(("allOf", "anyOf", "oneOf", "prefixItems"))
_SCHEMA_MAPS: Final = frozenset(("dependentSchemas", "patternProperties", "properties"))

# The keywords that hold subschemas, in any draft.
SUBSCHEMA_KEYWORDS: Final = _ONE_SCHEMA | _SCHEMA_LISTS | {"additionalItems"}
SCHEMA_MAP_KEYWORDS: Final = _SCHEMA_MAPS | {"$defs", "definitions"}

_SCHEMA_BYTES: Final = 64  # the estimated size that each subschema adds to the translation
_MAX_PATH_CHARS: Final = 100
_ROOT_URI: Final = "file:///schema"  # the base for relative references, which is never opened


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: object) -> bool:
    return all(name in JSON_TYPES for name in (value if isinstance(value, list) else [value]))


# For each keyword whose value is not a schema: what the value must be, in words and as a test.
_PLAIN: Final[dict[str, tuple[str, Callable[[Any], bool]]]] = {
    "type": ("the name of a JSON type, or a list of them", _is_type),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "required": ("a list of names", _is_names),
    "dependentRequired": (
        "a map to names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
    "pattern": ("a string", lambda value: isinstance(value, str)),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a positive number", lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), ("a number", _is_number)),
}
_COUNTS: Final = frozenset(
    f"{bound}{noun}" for bound in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")
)
_KEYWORDS_BY_TYPE: Final = {
    "array": "items prefixItems minItems maxItems",
    "integer": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "object": "properties patternProperties additionalProperties required minProperties maxProperties",
    "string": "pattern format minLength maxLength",
}
_TYPE_OF_KEYWORD: Final = {key: kind for kind, keys in _KEYWORDS_BY_TYPE.items() for key in keys.split()}


def normal_form(document: Schema) -> Schema:
    return _Reader(document).read()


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
            for key, value in item.items():
                if key in SUBSCHEMA_KEYWORDS:
                    pending.append((f"{path}/{key}", value))
                elif key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                    pending += ((f"{path}/{key}/{name}", each) for name, each in value.items())


class _Reader:
    def __init__(self, document: Schema) -> None:
        self._document = document
        self._names: dict[int, str] = {}  # the name in `$defs` of each referenced schema, by its `id()`
        self._referenced: list[tuple[object, str]] = []  # those schemas, each with a reference for error messages

    def read(self) -> Schema:
        root: Schema = self._schema(self._document, "#")
        # Reading a referenced schema may append more of them to the list.
        definitions = {str(number): self._schema(*each) for number, each in enumerate(self._referenced)}
        return root | {"$defs": definitions} if definitions else root

    def _schema(self, source: object, path: str) -> Any:
        spend(_SCHEMA_BYTES)
        path = path[-_MAX_PATH_CHARS:]
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            raise GrammarError(f"the schema at {path!r} must be an object or boolean")
        schema: Schema = {}
        # Keywords for other types have no effect, and are often malformed, as is `"required": true` on a string.
        types = possible_types((source,)) if _is_type(source.get("type")) else JSON_TYPES
        for key, value in _modernized(source).items():
            if key in _TYPE_OF_KEYWORD and _TYPE_OF_KEYWORD[key] not in types:
                continue
            if (normal := self._keyword(key, value, source, path)) is not None:
                schema[key] = normal
        return schema

    def _keyword(self, key: str, value: Any, source: Schema, path: str) -> object:
        """Returns the keyword's value in the normal form, or None if the keyword is left out."""

        def require(condition: bool, expected: str) -> None:
            if not condition:
                raise GrammarError(f"`{key}` at {path!r} must be {expected}")

        if key == "propertyNames":
            names = self._integer_names(value) or self._schema(value, f"{path}/{key}")
            return None if names in (True, {}, {"type": "string"}) else names
        if key in _ONE_SCHEMA:
            return self._schema(value, f"{path}/{key}")
        if key in _SCHEMA_LISTS:
            require(isinstance(value, list), "a list of schemas")
            if not value:
                require(key in ("allOf", "prefixItems"), "a list with at least one schema")
            return [self._schema(each, f"{path}/{key}/{index}") for index, each in enumerate(value)] or None
        if key in _SCHEMA_MAPS:
            require(isinstance(value, dict), "an object")
            return {name: self._schema(each, f"{path}/{key}/{name}") for name, each in value.items()}
        if key in _COUNTS:
            require(_is_number(value) and value >= 0 and not value % 1, "an integer that is not negative")
            return min(int(value), MAX_EXACT)
        if key in _PLAIN:
            expected, is_valid = _PLAIN[key]
            require(is_valid(value), expected)
            if key == "enum":
                _check_constant(value)
            elif key in ("type", "required") and isinstance(value, list):
                return list(dict.fromkeys(value))
            return None if value is False else value
        if key in ("$ref", "$dynamicRef", "$recursiveRef"):
            require(key == "$ref", "replaced with `$ref`")
            require(isinstance(value, str), "a string")
            return f"#/$defs/{self._name(self._resolve(source), value)}"
        match key, value:
            case "format", str() if value in FORMAT_PATTERNS and not (value in LIBRARY_FORMATS and "pattern" in source):
                return value
            case "discriminator", {"propertyName": str(name)} if "oneOf" in source:
                return {"propertyName": name}
        return None

    def _integer_names(self, names: object) -> Schema | None:
        """Spells out the keys of `dict[IntEnum, ...]`. Pydantic lists them as integers, which no key could equal."""
        match self._resolve(names) if isinstance(names, dict) and isinstance(names.get("$ref"), str) else names:
            case {"enum": [_, *_] as values} if all(type(value) is int for value in values):
                return {"enum": list(map(str, values))}
        return None

    def _name(self, target: object, reference: str) -> str:
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._referenced))
            self._referenced.append((target, reference))
        return self._names[id(target)]

    def _resolve(self, source: Schema) -> object:
        resources, bases = self._index
        reference, base = source["$ref"], bases.get(id(source), _ROOT_URI)
        address, _, fragment = reference.partition("#")
        with suppress(LookupError, ValueError, TypeError):
            uri = urljoin(base, address) if address else base
            if fragment and not fragment.startswith("/"):
                return resources[f"{uri}#{fragment}"]
            target: Any = resources[uri]
            for step in unquote(fragment).split("/")[1:]:
                # A JSON Pointer writes "/" as "~1", and "~" as "~0".
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            return target
        raise GrammarError(f"the `$ref` {reference[:_MAX_PATH_CHARS]!r} points to nothing within the schema")

    @cached_property
    def _index(self) -> tuple[dict[str, Schema], dict[int, str]]:
        """The subschemas that have an `$id` or `$anchor`, by URI, and the base URI of each `$ref`, by `id()`."""
        resources, bases = {_ROOT_URI: self._document}, {}
        draft = str(self._document.get("$schema"))
        id_keyword = "id" if "draft-04" in draft else "$id"
        # Other objects, such as an `enum`'s values, have no identifiers. A `$ref` may still point into one.
        schemas = {id(each) for _, each in subschemas(self._document)}
        pending: list[tuple[Any, str]] = [(self._document, _ROOT_URI)]
        while pending:
            item, base = pending.pop()
            spend(_SCHEMA_BYTES // 4)
            if id(item) in schemas:
                anchor = item.get("$anchor")
                # Up to draft 7, an `$id` beside a `$ref` has no effect. Generators still put one on the root.
                is_ignored = "$ref" in item and "draft-0" in draft and item is not self._document
                if isinstance(uri := item.get(id_keyword), str) and not is_ignored:
                    address, _, fragment = uri.partition("#")
                    anchor = anchor or fragment
                    with suppress(ValueError):
                        resources.setdefault(base := urljoin(base, address), item)
                    spend(len(base))
                if anchor:
                    resources[f"{base}#{anchor}"] = item
                    spend(len(base))
            if isinstance(item, dict) and "$ref" in item:
                bases[id(item)] = base
            children = item.values() if isinstance(item, dict) else item
            pending += ((child, base) for child in children if isinstance(child, dict | list))
        return resources, bases


def _modernized(source: Schema) -> Schema:
    """Returns a shallow copy of the schema, with the keywords of older drafts replaced."""
    schema = dict(source)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:  # Even `"items": true` would leave nothing to `unevaluatedItems`.
            schema["items"] = schema["additionalItems"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(dependencies := schema.get("dependencies"), dict):
        for keyword, kind in (("dependentRequired", list), ("dependentSchemas", dict | bool)):
            if entries := {name: each for name, each in dependencies.items() if isinstance(each, kind)}:
                schema.setdefault(keyword, entries)
    if "const" in schema and isinstance(listed := schema.get("enum", [schema["const"]]), list):
        key = value_key(schema["const"])
        schema["enum"] = [value for value in listed if value_key(value) == key]
    encoding = schema.get("contentEncoding")
    if encoding in ("base64", "base64url") and schema.get("format") in (None, "binary", "byte", encoding):
        schema["format"] = f"{encoding}-bytes"
    match schema:
        case {"allOf": [{"pattern": str(ipv4)}, {"pattern": str(ipv6)}]} if _are_zod_networks(ipv4, ipv6):
            schema["allOf"] = [{"anyOf": schema["allOf"]}]
    return schema


def _are_zod_networks(ipv4: str, ipv6: str) -> bool:
    """Recognises Zod 3's `cidr()`, which allows either kind of network. Its converter asks for both by mistake."""
    return (
        ipv4.startswith("^(?:(?:25[0-5]|")
        and ipv4.endswith(r"\/(3[0-2]|[12]?[0-9])$")
        and ipv6.startswith("^(([0-9a-fA-F]{1,4}:){7,7}")
        and ipv6.endswith(r"\/(12[0-8]|1[01][0-9]|[1-9]?[0-9])$")
    )


def _check_constant(value: object) -> None:
    """Rejects integers beyond 2^53, for which llguidance would generate a nearby value."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_constant(each)
    elif isinstance(value, int) and abs(value) > MAX_EXACT:
        raise GrammarError("an integer in `const` or `enum` is beyond 2^53, and cannot be matched exactly")
