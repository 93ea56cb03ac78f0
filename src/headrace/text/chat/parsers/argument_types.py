"""Finds the type of an argument that was written without quotes, where only the schema tells 1 from "1".

The schemas come from a client. They may be invalid, recursive or huge, so each question gets a fixed number of steps,
and a schema that cannot be understood within them allows every type.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, Final

import re2

from headrace.text.chat.parsers.values import NotACallError, to_json
from headrace.text.schemas import JSON_TYPES, Schema, resolve, type_of

# Where a string is allowed, a text that is longer than this is never a number or a constant, so it can be streamed.
MAX_SCALAR_LENGTH: Final = 40
CONTAINER_TYPES: Final = {"{": "object", "[": "array"}

_ANY_TYPE: Final = frozenset(JSON_TYPES)
_MAX_STEPS: Final = 1000
_MAX_DEPTH: Final = 32
_MAX_LENGTH: Final = 1000  # of a pattern or a reference
_STEPS_PER_PATTERN: Final = 30
_VALUES_PER_STEP: Final = 20
_PATTERN_OPTIONS: Final = re2.Options()
_PATTERN_OPTIONS.log_errors = False
_PATTERN_OPTIONS.max_mem = 1 << 16


class ValueSchema:
    """The schema of one value, within the `root` schema of a function's parameters."""

    def __init__(self, schema: object, root: Schema) -> None:
        self._schema, self._root = schema, root
        walk = _Walk(root)
        self.types = walk.types(schema) or _ANY_TYPE  # the JSON types that the value may have
        self._enums = walk.enums
        self.is_declared = schema is not None

    def member(self, key: str, earlier: Mapping[str, str]) -> "ValueSchema":
        """Returns the schema of a member of this object. `earlier` has the texts of the members that came before."""
        walk = _Walk(self._root)
        return ValueSchema(walk.inner(self._schema, lambda each: walk.member(each, key), earlier), self._root)

    def item(self, index: int) -> "ValueSchema":
        return ValueSchema(_Walk(self._root).inner(self._schema, lambda each: _item(each, index), {}), self._root)

    def has_properties(self) -> bool:
        """Returns whether the schema lists any key."""
        return _Walk(self._root).inner(self._schema, lambda each: each.get("properties") or None, {}) is not None

    def required(self) -> list[Any]:
        match resolve(self._schema, self._root):
            case {"required": list(keys)}:
                return keys
        return []

    def is_string(self, start: str) -> bool:
        """Returns whether every text that begins with `start` is a string."""
        if len(self.types) == 1 or "string" not in self.types:
            return "string" in self.types
        return len(start) > MAX_SCALAR_LENGTH and CONTAINER_TYPES.get(start.lstrip()[:1]) not in self.types

    def to_json(self, text: str, may_be_string: bool = True) -> str:
        """Returns the JSON for the value that `text` stands for.

        A text that fits no other type is a string, unless the schema allows none and the text is a damaged array or
        object, which raises `NotACallError`.

        Chat templates write Python's literals as well as JSON. Where a string is allowed, the only ones that are
        accepted are `True`, `False` and `None`.
        """
        with suppress(NotACallError, ValueError, RecursionError):
            if not may_be_string or "string" not in self.types:
                return to_json(text)
            if not self.is_string(text[: MAX_SCALAR_LENGTH + 1]) and not any(text in each for each in self._enums):
                converted = to_json(text)
                value = json.loads(converted if text in ("True", "False", "None") else text, strict=False)
                if type_of(value) in self.types - {"string"}:
                    return converted
        if "string" not in self.types and (text.lstrip().startswith(("[", "{")) or text.rstrip().endswith(("]", "}"))):
            raise NotACallError
        return json.dumps(text, ensure_ascii=False)


class _Walk:
    """One bounded pass over a schema, through its references and combinators."""

    def __init__(self, root: Schema) -> None:
        self.enums: list[list[Any]] = []  # every `enum` and `const` that `types` has met
        self._root = root
        self._steps = _MAX_STEPS
        self._path: set[int] = set()

    def types(self, schema: object) -> frozenset[str]:
        if schema is False or id(schema) in self._path:  # A cycle adds no type of its own.
            return frozenset()
        if not isinstance(schema, dict) or not self._may_enter():
            return _ANY_TYPE
        types = self._own_types(schema)
        with self._inside(schema):
            for part in self._parts(schema):
                types &= self.types(part)
            for branches in _alternatives(schema):
                allowed = frozenset[str]().union(*map(self.types, self._within_budget(branches)))
                types &= allowed if self._steps > 0 else _ANY_TYPE
        return types | {"null"} if schema.get("nullable") is True else types

    def inner(self, schema: object, pick: Callable[[Schema], object], earlier: Mapping[str, str]) -> object:
        """Returns the schema of a member or an item, or None if nothing describes it. `pick` finds it in one subschema.

        A branch that does not describe the member is ignored, although it would allow any value. So is a branch that an
        `earlier` member rules out, as the tag of a discriminated union does.
        """
        if not isinstance(schema, dict) or id(schema) in self._path or not self._may_enter():
            return None
        found = [pick(schema)]
        with self._inside(schema):
            found += (self.inner(part, pick, earlier) for part in self._parts(schema))
            for branches in (*_alternatives(schema), [schema.get("then"), schema.get("else")]):
                possible = (each for each in self._within_budget(branches) if not self._rules_out(each, earlier))
                found.append(_combined("anyOf", [self.inner(each, pick, earlier) for each in possible]))
        return _combined("allOf", found)

    def member(self, schema: Schema, key: str) -> object:
        listed, patterns = schema.get("properties"), schema.get("patternProperties")
        found = [listed[key]] if isinstance(listed, dict) and key in listed else []
        for pattern in patterns if isinstance(patterns, dict) else ():
            if self._steps <= 0:
                break
            self._steps -= _STEPS_PER_PATTERN
            with suppress(re2.error, UnicodeError):
                if len(pattern) <= _MAX_LENGTH and re2.search(pattern, key, _PATTERN_OPTIONS):
                    found.append(schema["patternProperties"][pattern])
        others = schema.get("additionalProperties", schema.get("unevaluatedProperties"))
        return _combined("allOf", found) if found else others or None

    def _own_types(self, schema: Schema) -> frozenset[str]:
        named = schema.get("type")
        names = [
            each[:16].lower() for each in (named[:16] if isinstance(named, list) else [named]) if isinstance(each, str)
        ]
        types = _ANY_TYPE.intersection(names) or _ANY_TYPE
        if "number" in types:
            types |= {"integer"}
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            self._steps -= len(values) // _VALUES_PER_STEP
            self.enums.append(values)
            types &= set(map(type_of, islice(values, _MAX_STEPS * _VALUES_PER_STEP)))
        return types

    def _rules_out(self, branch: object, earlier: Mapping[str, str]) -> bool:
        match self._resolve(branch):
            case {"properties": dict(listed)}:
                for key, text in islice(earlier.items(), _VALUES_PER_STEP):
                    match listed.get(key):
                        case {"const": str(tag)} | {"enum": [str(tag)]} if tag != text:
                            return True
        return False

    def _parts(self, schema: Schema) -> Iterator[object]:
        """Yields the subschemas that all apply."""
        if schema.get("$ref") == "#":
            yield self._root
        elif (target := self._resolve(schema)) is not schema:
            yield target
        if isinstance(parts := schema.get("allOf"), list):
            yield from self._within_budget(parts)

    def _resolve(self, schema: object) -> object:
        match schema:
            case {"$ref": str(pointer)} if len(pointer) > _MAX_LENGTH:
                return None
        return resolve(schema, self._root)

    def _within_budget(self, schemas: list[Any]) -> Iterator[object]:
        for each in schemas:
            if self._steps <= 0:
                return
            self._steps -= 1
            yield each

    def _may_enter(self) -> bool:
        self._steps -= 1
        return self._steps > 0 and len(self._path) < _MAX_DEPTH

    @contextmanager
    def _inside(self, schema: Schema) -> Iterator[None]:
        self._path.add(id(schema))
        yield
        self._path.remove(id(schema))


def _alternatives(schema: Schema) -> list[list[Any]]:
    return [schema[keyword] for keyword in ("anyOf", "oneOf") if isinstance(schema.get(keyword), list)]


def _combined(keyword: str, schemas: list[object]) -> object:
    present = [each for each in schemas if each is not None]
    return {keyword: present} if len(present) > 1 else next(iter(present), None)


def _item(schema: Schema, index: int) -> object:
    for keyword in ("prefixItems", "items"):
        if isinstance(first := schema.get(keyword), list) and index < len(first):
            return first[index]
    return schema["items"] if isinstance(schema.get("items"), dict) else None
