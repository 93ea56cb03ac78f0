"""Converts OpenAI's `response_format` to the equivalent grammar field of `sampling_params`."""

from typing import Any

from msgspec.json import encode

from headrace.core.errors import Field, InvalidRequestError


def grammar_field(response_format: dict[str, Any] | None) -> dict[str, str]:
    """Returns the equivalent `sampling_params` entry, or an empty dict for plain text."""
    form = {name: value for name, value in (response_format or {}).items() if value is not None}
    match form:
        case {"type": "text"} if form.get("schema") or form.get("json_schema"):
            raise _invalid("of type text cannot have a schema")
        case {"type": "text"}:
            return {}
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": dict() | bool() as schema}}:
            return {"json_schema": encode(schema).decode()}
        # SGLang and llama.cpp also accept the schema at the top level.
        case {"type": "json_schema" | "json_object", "schema": schema}:
            return {"json_schema": encode(schema).decode()}
        case {"type": "json_schema"}:
            raise _invalid("of type json_schema needs a schema, as an object in json_schema.schema")
        case {"type": "json_object"}:
            return {"json_schema": '{"type":"object"}'}
        case {"type": "structural_tag"}:
            return {"structural_tag": encode(form).decode()}
    if form:
        raise _invalid("needs a type of text, json_object, json_schema or structural_tag")
    return {}


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError((Field("response_format"), f" {problem}."))
