"""Derives JSON Schemas from the Python types of requests and replies.

msgspec describes only what it could decode, which excludes a union of several TypedDicts. Replies have many of those,
so this module walks unions, lists and TypedDicts itself, and leaves every other type to msgspec.
"""

from types import UnionType
from typing import Any, Final, Union, get_args, get_origin, get_type_hints, is_typeddict

from msgspec.json import schema_components

Schema = dict[str, Any]

_REFERENCE: Final = "#/components/schemas/{name}"


class Schemas:
    """Collects the schemas of one document.

    msgspec names its components only once it has seen every type, because two may share a name. The schemas that
    `schema_for` returns therefore hold empty placeholders until `finish` fills them in.
    """

    def __init__(self) -> None:
        self._placeholders: list[tuple[object, Schema]] = []
        self._typed_dicts: dict[type, Schema] = {}

    def schema_for(self, python_type: Any) -> Schema:
        if get_origin(python_type) in (Union, UnionType):
            return {"anyOf": [self.schema_for(member) for member in get_args(python_type)]}
        if get_origin(python_type) is list:
            return {"type": "array", "items": self.schema_for(*get_args(python_type))}
        if is_typeddict(python_type):
            if python_type not in self._typed_dicts:
                self._typed_dicts[python_type] = self._object(python_type)
            return {"$ref": _REFERENCE.format(name=python_type.__name__)}
        placeholder: Schema = {}
        self._placeholders.append((python_type, placeholder))
        return placeholder

    def finish(self) -> dict[str, Schema]:
        """Fills in the placeholders, and returns the components that the schemas refer to."""
        schemas, components = schema_components([each for each, _ in self._placeholders], ref_template=_REFERENCE)
        for (_, placeholder), schema in zip(self._placeholders, schemas, strict=True):
            placeholder |= schema
        for typed_dict, schema in self._typed_dicts.items():
            assert typed_dict.__name__ not in components, f"two types are named {typed_dict.__name__}"
            components[typed_dict.__name__] = schema
        return components

    def _object(self, typed_dict: Any) -> Schema:
        return {
            "title": typed_dict.__name__,
            **({"description": typed_dict.__doc__} if typed_dict.__doc__ else {}),
            "type": "object",
            "properties": {name: self.schema_for(hint) for name, hint in get_type_hints(typed_dict).items()},
            "required": sorted(typed_dict.__required_keys__),
        }
