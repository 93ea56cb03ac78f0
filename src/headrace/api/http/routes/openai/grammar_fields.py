"""The request fields with which clients of OpenAI, SGLang, vLLM and llama-server ask for a grammar."""

import re
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from headrace.api.http.routes.openai.response_format import grammar_field
from headrace.core.errors import Field, InvalidRequestError
from headrace.service.protocol.call import RoutingFields
from headrace.service.protocol.limits import check_limit

# A list of allowed answers, as in `guided_choice`, becomes one regex. This limit on their total length keeps the regex
# within its own size limit, even after escaping.
_MAX_CHOICE_CHARS: Final = 40_000

_Json = str | dict[str, Any] | None
_Choices = Annotated[list[str], Meta(max_length=_MAX_CHOICE_CHARS // 4)] | None


class RequestedGrammar(Struct, frozen=True):
    field: str  # the request field, as the client named it
    kind: str  # the key of `sampling_params` that takes this kind of grammar
    source: str | dict[str, Any]


class StructuredOutputs(Struct, frozen=True):
    json: _Json = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices = None
    grammar: str | None = None
    structural_tag: _Json = None


# This inherits the routing fields only to pass them on to `OpenAIRequest`. A msgspec struct cannot have two bases that
# both declare fields.
class GrammarFields(RoutingFields, kw_only=True):
    response_format: dict[str, Any] | None = None
    json_schema: _Json = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: _Json = None
    grammar: str | None = None
    guided_json: _Json = None
    guided_regex: str | None = None
    guided_choice: _Choices = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def requested_grammar(self) -> RequestedGrammar | None:
        nested = self.structured_outputs
        candidates = [
            ("json_schema", "json_schema", self.json_schema),
            ("regex", "regex", self.regex),
            ("ebnf", "ebnf", self.ebnf),
            ("structural_tag", "structural_tag", self.structural_tag),
            ("grammar", "ebnf", self.grammar),
            ("guided_json", "json_schema", self.guided_json or None),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "regex", _one_of("guided_choice", self.guided_choice)),
            ("guided_grammar", "ebnf", self.guided_grammar),
            ("structured_outputs.json", "json_schema", nested.json),
            ("structured_outputs.json_object", "json_schema", {"type": "object"} if nested.json_object else None),
            ("structured_outputs.regex", "regex", nested.regex),
            ("structured_outputs.choice", "regex", _one_of("structured_outputs.choice", nested.choice)),
            ("structured_outputs.grammar", "ebnf", nested.grammar),
            ("structured_outputs.structural_tag", "structural_tag", nested.structural_tag),
            *(("response_format", kind, source) for kind, source in grammar_field(self.response_format).items()),
        ]
        requested = [
            RequestedGrammar(field, kind, source) for field, kind, source in candidates if source or source == {}
        ]
        if len(requested) > 1:
            first, second = (Field(each.field) for each in requested[:2])
            raise InvalidRequestError(("Give only one of ", first, " and ", second, "."), second.name)
        return requested[0] if requested else None


def _one_of(field: str, choices: list[str] | None) -> str | None:
    if not choices:
        return None
    check_limit(field, sum(map(len, choices)), _MAX_CHOICE_CHARS, "characters")
    return f"(?:{'|'.join(map(re.escape, choices))})"
