import msgspec
from msgspec.structs import replace

from headrace.core.constraint import Grammar
from headrace.core.messages import GenerateReq, SubmitReq
from headrace.core.sampling import Sampler, StopRule
from headrace.engine.shared_fields import CompactSubmit, with_repeats, without_repeats


def test_what_requests_share_crosses_to_an_engine_process_once_and_stays_shared():
    sampler = Sampler(logit_bias=tuple((token, 1.0) for token in range(1000)))
    stop = StopRule(5, token_ids=frozenset(range(1000)))
    first = GenerateReq(0, "r", list(range(8000)), sampler, stop, grammar=Grammar("regex", "a" * 5000))
    samples = [
        replace(first, serial=sample_index, sampler=replace(sampler, sample_index=sample_index))
        for sample_index in range(100)
    ]
    message = SubmitReq([*samples, GenerateReq(100, "other", [1], Sampler(), StopRule(1))])
    wire = msgspec.msgpack.encode(without_repeats(message))
    assert len(wire) < 3 * len(msgspec.msgpack.encode(first))
    received = with_repeats(msgspec.msgpack.decode(wire, type=CompactSubmit))
    assert received == message
    assert len({id(spec.prompt) for spec in received.requests}) == 2
