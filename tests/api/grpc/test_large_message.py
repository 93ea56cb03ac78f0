"""A large message is parsed in pieces, within limits on its counts."""

import pytest
from google.protobuf.message import DecodeError
from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc import large_message
from headrace.api.grpc.large_message import MAX_MESSAGES, MAX_NUMBERS, MAX_STRINGS, parse_in_pieces
from headrace.core.errors import InvalidRequestError
from tests.api.grpc.worker import SCHEDULER, ends_with, request

LARGE = request(
    range(200_000),
    {"logit_bias": dict.fromkeys(map(str, range(40_000)), 0.5), "regex": "a+", "custom_params": {"a": [1, {"b": "c"}]}},
    request_id="large",
    mm_inputs={"pixel_values": {"data": bytes(300_000)}, "model_specific_tensors": {"grid": {"data": bytes(300_000)}}},
    input_embeds=[0.5] * 100,
    stream=True,
).SerializeToString()
OVERRIDES = request([9], {"json_schema": "{}"}, request_id="later").SerializeToString()
UNKNOWN_FIELD = b"\xf8\x07\x01"
UNKNOWN_GROUP = b"\xfb\x07" + LARGE + b"\xfc\x07"
UNPACKED_ID = b"\x40\x07"  # of `token_ids_logprob`


@pytest.mark.parametrize(
    "body",
    [LARGE, LARGE + OVERRIDES, OVERRIDES + UNKNOWN_FIELD + LARGE + UNPACKED_ID * 3, UNKNOWN_GROUP + OVERRIDES],
    ids=["plain", "overridden", "mixed", "group"],
)
def test_the_pieces_add_up_to_what_one_parse_gives(body):
    parse_in_pieces(body, message := pb.GenerateRequest())
    assert message == pb.GenerateRequest.FromString(body)


@pytest.mark.parametrize(
    "body", [b"\x0b", b"\x0c", b"\x12\x05\x12", b"\x80", b"\x0f", b"\x0a\x02\xff\xff", b"\x12\x03\x12\x01\x80"]
)
def test_a_broken_message_is_refused(body):
    with pytest.raises(DecodeError):
        parse_in_pieces(body, pb.GenerateRequest())


def test_ids_past_the_limit_are_never_parsed():
    body, message = request([5] * (MAX_NUMBERS + 1)).SerializeToString(), pb.GenerateRequest()
    with pytest.raises(InvalidRequestError, match="input_ids"):
        parse_in_pieces(body, message)
    assert not message.tokenized.input_ids


@pytest.mark.parametrize(
    ("field", "value", "limit", "unit"),
    [("modalities", "", MAX_STRINGS, "strings"), ("mm_placeholders", {}, MAX_MESSAGES, "nested messages")],
)
def test_the_server_names_the_field_that_passes_a_limit(worker, field, value, limit, unit):
    named = f"`mm_inputs.{field}` takes the request past its limit of {limit} {unit}"
    with ends_with(StatusCode.INVALID_ARGUMENT, named):
        next(worker.stub.Generate(request(mm_inputs={field: [value] * (limit + 1)})))


def test_the_server_answers_a_large_message_as_it_does_a_small_one(worker):
    padding = pb.GenerateRequest(tokenized={"original_text": "x" * (20 << 20)}).SerializeToString()
    (reply,) = worker.channel.unary_stream(f"/{SCHEDULER}/Generate")(padding + request().SerializeToString())
    assert pb.GenerateResponse.FromString(reply).complete.output_ids == worker.complete().output_ids


@pytest.mark.parametrize("name", ["stream", "token_ids_logprob"])
def test_a_packed_field_without_a_whole_number_still_counts(monkeypatch, name):
    monkeypatch.setattr(large_message, "MAX_NUMBERS", 100)
    tag = pb.GenerateRequest.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    field = (bytes([tag]) if tag < 0x80 else bytes([tag & 0x7F | 0x80, tag >> 7])) + b"\x01\x80"
    with pytest.raises(InvalidRequestError, match=name):
        parse_in_pieces(field * 101, pb.GenerateRequest())
