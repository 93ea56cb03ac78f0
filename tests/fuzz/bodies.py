"""Request bodies drawn from each route's own schema: mostly well typed, at the edges, with some junk."""

import asyncio
import json
import re
from contextlib import suppress

from hypothesis import strategies as st
from msgspec import inspect

from headrace.service.protocol.sampling import SamplingParams
from headrace.service.protocol.weight_requests import GroupUpdate, PickledUpdate

VOCAB = 49_152
INTS = st.sampled_from(
    [0, 1, 1, 2, 2, 3, 5, 17, -1, -2, VOCAB - 1, VOCAB, 2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**30]
)
FLOATS = st.sampled_from([0.0, 0.5, 0.5, 1.0, 1.0, 2.0, -1.0, 1e-9, 5e-324, 1e38, 1e308, float("nan"), float("inf")])
WORDS = ["", "a", "Hello there", "5", "-1", "é😀", "\0", "\ud800", "<|im_end|>", "{{ 1 }}", "%s", "(", "x" * 3000]
TEXTS = st.sampled_from(WORDS) | st.text(max_size=8)
JUNK = st.recursive(
    st.none() | st.booleans() | INTS | FLOATS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


def mostly(good, other=JUNK):
    return st.integers(0, 9).flatmap(lambda roll: good if roll < 9 else other)


def record(**fields):
    return st.fixed_dictionaries({name: mostly(values) for name, values in fields.items()})


SCHEMAS = st.recursive(
    st.sampled_from([{}, {"type": "string"}, {"type": "integer", "minimum": 3, "maximum": 1}, {"$ref": "#"}, False]),
    lambda inner: (
        record(type=st.just("object"), properties=st.dictionaries(TEXTS, inner, max_size=2))
        | record(type=st.just("array"), items=inner, minItems=INTS)
        | record(enum=st.lists(JUNK, max_size=2))
    ),
    max_leaves=3,
)
TAGS = record(
    type=st.just("structural_tag"),
    structures=st.lists(record(begin=TEXTS, schema=SCHEMAS, end=TEXTS), max_size=2),
    triggers=st.lists(TEXTS, max_size=2),
)
CALLS = st.lists(record(id=TEXTS, function=record(name=TEXTS, arguments=JUNK.map(json.dumps))), max_size=2)
ROLES = st.sampled_from(["user", "assistant", "system", "tool"])
NAMES = st.sampled_from(["f", "f", "g", "a b"])
BLOCKS = (
    record(type=st.just("text"), text=TEXTS)
    | record(type=st.just("thinking"), thinking=TEXTS)
    | record(type=st.just("tool_use"), id=TEXTS, name=NAMES, input=SCHEMAS)
    | record(type=st.just("tool_result"), tool_use_id=TEXTS, content=TEXTS)
)
CONTENT = TEXTS | st.lists(record(type=st.just("text"), text=TEXTS) | BLOCKS, max_size=2)
FUNCTIONS = record(name=NAMES, parameters=SCHEMAS, input_schema=SCHEMAS, strict=st.booleans())
INPUT_FORMATS = record(
    type=st.just("grammar"),
    syntax=st.sampled_from(["lark", "regex"]),
    definition=st.sampled_from(['start: "a"+', "start: start", "[0-9]{3}"]) | TEXTS,
)
CUSTOM_TOOLS = record(name=NAMES, format=INPUT_FORMATS).map(lambda tool: {"type": "custom", "custom": tool, **tool})
TOOLS = (
    FUNCTIONS
    | FUNCTIONS.map(lambda function: {"type": "function", "function": function, **function})
    | CUSTOM_TOOLS
    | record(type=st.just("namespace"), name=NAMES, tools=st.lists(CUSTOM_TOOLS, max_size=2))
    | record(type=st.sampled_from(["web_search", "local_shell", "tool_search"]), execution=st.just("client"))
)
ITEMS = (
    record(role=ROLES, content=CONTENT)
    | record(type=st.just("reasoning"), content=CONTENT)
    | record(type=st.just("function_call"), call_id=TEXTS, name=NAMES, arguments=JUNK.map(json.dumps))
    | record(type=st.just("function_call_output"), call_id=TEXTS, output=CONTENT)
    | record(type=st.just("custom_tool_call"), call_id=TEXTS, name=NAMES, input=TEXTS)
    | record(type=st.sampled_from(["additional_tools", "tool_search_output"]), tools=st.lists(TOOLS, max_size=2))
    | record(type=st.sampled_from(["web_search_call", "local_shell_call"]), id=TEXTS, action=SCHEMAS)
    | record(type=st.sampled_from(["item_reference", "compaction_trigger", "configuration_update"]), id=TEXTS)
    | record(type=st.just("compaction"), encrypted_content=st.just("headrace.1.SGk="))
)
PATTERNS = st.sampled_from(["a+", "[0-9]{3}", "(a|b)*c", "", ".*", "a{99999999}", "[^\\s\\S]", "(?=a)", "\\"])
SESSIONS = st.sampled_from(["s1", "s2"])

# Fields whose schema says only "a string" or "an object", but which have a structure of their own.
STRUCTURED = {
    "messages": st.lists(record(role=ROLES, content=CONTENT) | record(role=ROLES, tool_calls=CALLS), max_size=3),
    "tools": st.lists(TOOLS, max_size=2),
    "tool_choice": st.sampled_from(["required", "none"])
    | record(type=st.sampled_from(["function", "custom", "web_search", "tool", "any"]), name=NAMES),
    "input": TEXTS | st.lists(ITEMS, max_size=3),
    "custom_params": record(thinking_budget=INTS),
    "json_schema": SCHEMAS.map(json.dumps),
    "structural_tag": TAGS.map(json.dumps),
    "regex": PATTERNS,
    "stop_regex": PATTERNS,
    "ebnf": st.sampled_from(
        ['root ::= "a" | "b" root', "root ::= root", "root ::= missing", 'root ::= ""', "root ::="]
    ),
    "response_format": TAGS
    | record(type=st.sampled_from(["json_object", "text"]))
    | record(type=st.just("json_schema"), json_schema=record(name=TEXTS, schema=SCHEMAS)),
    "logit_bias": st.dictionaries(INTS.map(str), FLOATS, max_size=2),
    "model": TEXTS | TEXTS.map("base:{}".format),
    "session_id": SESSIONS,
    "session_params": st.fixed_dictionaries(
        {"id": SESSIONS}, optional={"rid": TEXTS, "offset": INTS, "drop_previous_output": st.booleans()}
    ),
}

_SHAPES_READ_LATE = {"/update_weights_from_tensor": PickledUpdate, "/update_weights_from_distributed": GroupUpdate}

# Never drawn: the server would create such a folder, download such a model or connect to such a peer.
NAMES_A_PLACE = re.compile(r"(^|_)(dir|path|file|url|address|host|port)s?$")


def values(shape):
    match shape:
        case inspect.UnionType():
            return st.one_of([values(each) for each in shape.types])
        case inspect.StructType():
            return fields_of(shape)
        case inspect.ListType() | inspect.VarTupleType():
            return st.lists(values(shape.item_type), max_size=3)
        case inspect.DictType():
            return st.dictionaries(TEXTS, values(shape.value_type), max_size=2)
        case inspect.LiteralType():
            return st.sampled_from(shape.values)
    plain = {inspect.IntType: INTS, inspect.FloatType: FLOATS, inspect.StrType: TEXTS, inspect.BoolType: st.booleans()}
    return plain.get(type(shape), JUNK)


def fields_of(struct):
    """A few fields at a time, since one bad field hides all the others."""

    def field_values(field):
        if field.name == "sampling_params":
            return fields_of(inspect.type_info(SamplingParams))
        return STRUCTURED[field.name] if field.name in STRUCTURED else values(field.type)

    fields = [field for field in struct.fields if not NAMES_A_PLACE.search(field.name)]
    pairs = [st.tuples(st.just(field.encode_name), mostly(field_values(field))) for field in fields]
    return st.lists(st.one_of(pairs), max_size=4).map(dict) if pairs else st.just({})


def without_places(body):
    """Removes the fields that name a path or a peer, which junk may contain by chance."""
    if not isinstance(body, dict):
        return body
    return {name: value for name, value in body.items() if not NAMES_A_PLACE.search(name)}


class _Spy:
    """Stands in for a request, to learn which schema a handler reads it with."""

    shape = None

    async def json(self, shape):
        self.shape = shape
        raise LookupError

    optional_json = json

    def __getattr__(self, _):
        return self


def bodies_for(operation):
    """None if the route reads no JSON."""
    spy = _Spy()
    spy.shape = _SHAPES_READ_LATE.get(operation.paths[0])
    with suppress(LookupError, TypeError):
        asyncio.run(operation.handler(spy))
    return spy.shape and fields_of(inspect.type_info(spy.shape))
