"""Decoding in pieces, against msgspec's decoding of the whole."""

import json
from threading import Event
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.api.http.body import large_json
from headrace.api.http.body.large_json import decode_in_pieces
from headrace.api.http.body.large_lists import parse_in_slices
from headrace.api.http.routes.openai.chat_request import ChatRequest
from headrace.api.http.routes.sglang.tokenize import DetokenizeRequest
from headrace.core.errors import RequestError
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.parsing import parse_decoded
from headrace.utils.cancellation import WorkCancelled, run_cancellable

TEXT = st.text(st.sampled_from('ab,:"\\[]{} \n\0é中😀u'), max_size=60)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e9, 1e9) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=30)


def outcome(decode, body):
    try:
        return repr(decode(body))  # Unlike `==`, it tells 1 from 1.0 and from True.
    except ValueError:
        return "refused"


@settings(max_examples=300, deadline=None)
@given(VALUES, st.booleans(), st.sampled_from([None, 1]), st.integers(32, 100), st.data())
def test_any_body_is_read_or_refused_as_msgspec_does(value, escaped, indent, slice_bytes, data):
    body = json.dumps(value, ensure_ascii=escaped, indent=indent).encode()
    at = data.draw(st.integers(0, len(body)))
    mark = data.draw(st.sampled_from([b"", b",", b'"', b"]", b"}", b"[", b":", b"\\", b"\x80", b"\\ud83d"]))
    with patch.object(large_json, "_SLICE_BYTES", slice_bytes):
        for each in (body, body[:at], body[:at] + mark + body[at:], body[:at] + mark + body[at + 1 :]):
            assert outcome(decode_in_pieces, bytearray(each)) == outcome(msgspec.json.decode, each)


@pytest.mark.parametrize(
    "value",
    [[1000] * 200_000, [[1000] * 50] * 4000, [{"a": "b,]"}] * 50_000, '"中😀' * 200_000, {"a": {"b": [1.5] * 200_000}}],
    ids=["ids", "batch", "objects", "string", "nested"],
)
def test_no_call_into_msgspec_gets_more_than_a_slice(value):
    with patch.object(large_json, "decode", wraps=msgspec.json.decode) as decode:
        assert decode_in_pieces(json.dumps(value).encode()) == value
    assert max(len(call.args[0]) for call in decode.call_args_list) <= large_json._SLICE_BYTES + 2


def test_equal_ids_share_one_object():
    batch = decode_in_pieces(json.dumps([[1000] * 10_000] * 3).encode())
    assert len({id(token) for ids in batch for token in ids}) <= 4  # The last of each long list is read alone.


@pytest.mark.parametrize(
    ("item", "limit"), [(b"[],", large_json.MAX_BODY_ARRAYS), (b'"a",', large_json.MAX_BODY_NON_INTEGERS)]
)
def test_too_many_costly_values_get_413(item, limit):
    assert len(decode_in_pieces(b"[%b0]" % (item * (limit - 1)))) == limit
    with pytest.raises(RequestError, match=str(limit)):
        decode_in_pieces(b"[%b0]" % (item * limit))


def test_an_error_gives_its_place_in_the_whole_body():
    with pytest.raises(ValueError, match=r"byte 200001\)"):
        decode_in_pieces(b"[" + b"1," * 100_000 + b"x,1]")


def test_decoding_stops_when_its_caller_has_left():
    (left := Event()).set()
    with pytest.raises(WorkCancelled):
        run_cancellable(lambda: decode_in_pieces(b"[1]"), left)


@pytest.mark.parametrize(
    ("shape", "raw"),
    [
        (GenerateRequest, {"input_ids": list(range(50_000)), "stream": True}),
        (GenerateRequest, {"input_ids": [[7] * 900] * 50, "rid": "a"}),
        (DetokenizeRequest, {"tokens": list(range(50_000))}),
        (ChatRequest, {"messages": [{"role": "user", "content": "a"}] * 20_000}),
    ],
    ids=["ids", "batch", "required", "messages"],
)
def test_long_lists_are_checked_in_slices_with_the_same_result(shape, raw):
    whole, sliced = parse_decoded(raw, shape), parse_in_slices(dict(raw), shape)
    assert isinstance(sliced, shape) and type(sliced) is not shape
    assert msgspec.structs.asdict(sliced) == msgspec.structs.asdict(whole)


def test_a_wrong_item_of_a_long_list_is_named_by_its_index():
    with pytest.raises(RequestError, match=r"input_ids\[50000\]"):
        parse_in_slices({"input_ids": [5] * 50_000 + ["a"]}, GenerateRequest)


def test_a_long_list_keeps_its_limit_on_length():
    with pytest.raises(RequestError, match=r"`cache_salt`.*length"):
        parse_in_slices({"text": "a", "cache_salt": ["a"] * 70_000}, GenerateRequest)
