"""How a gateway's fields pair samples with those of another worker."""

import asyncio

import pytest

from headrace import InvalidRequestError, RequestError
from headrace.core.messages import ABANDONED, ABORTED_ON_REQUEST, Aborted, AbortReq, Bootstrap, ReachedLength
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.parsing import parse
from tests.service.scripted import LONG_TEXT, scripted_replicas, scripted_service, settle

pytestmark = pytest.mark.anyio

PAIRED = {"bootstrap_host": "prefill", "bootstrap_port": 9000, "bootstrap_room": 10}


def call(n=1, **fields):
    body = {"input_ids": [[5], [6]], "sampling_params": {"n": n}} | PAIRED | fields
    return parse(body, GenerateRequest).to_call()


def instant_service(tiny_model, role):
    """The engine ends each request at once, because a decode worker accepts none before its first output."""
    service, engine = scripted_service(tiny_model, disaggregation_mode=role)
    engine.refusal = lambda _: ReachedLength(0)
    return service, engine


def rooms(messages):
    return [message.bootstrap.room for message in messages]


@pytest.mark.parametrize(
    ("n", "room", "expected"),
    [
        (1, 10, [10, 11]),
        (1, [7, 0], [7, 0]),
        (2, 10, [10, 11, 12, 13]),
        (2, [9, 3], [9, 10, 3, 4]),
        (2, [4, 2**63 - 1, 2, 1], [4, 2**63 - 1, 2, 1]),
    ],
)
async def test_each_sample_gets_a_room(tiny_model, n, room, expected):
    service, engine = instant_service(tiny_model, "decode")
    await service.submit(call(n, bootstrap_room=room))
    assert rooms(engine.submits[0]) == expected


async def test_a_bootstrap_holds_the_address_and_the_rank(tiny_model):
    service, engine = instant_service(tiny_model, "decode")
    address = {"bootstrap_host": ["[::1]", "b"], "bootstrap_port": [None, 70]}
    await service.submit(call(**address, disagg_prefill_dp_rank=3))
    assert [each.bootstrap for each in engine.submits[0]] == [
        Bootstrap("::1", 8998, 10, 3),
        Bootstrap("b", 70, 11, 3),
    ]


@pytest.mark.parametrize(
    ("role", "fields", "field"),
    [
        ("null", {}, "bootstrap_host"),
        ("decode", dict.fromkeys(PAIRED), "bootstrap_host"),
        ("prefill", dict.fromkeys(PAIRED), "bootstrap_host"),
        ("decode", {"bootstrap_host": "a\nb"}, "bootstrap_host"),
        ("decode", {"bootstrap_host": ["a", None]}, "bootstrap_host"),
        ("decode", {"input_ids": [[5]] * 65, "bootstrap_port": list(range(1, 66))}, "bootstrap_host"),
        ("decode", {"bootstrap_port": 65536}, "bootstrap_port"),
        *(("prefill", {"bootstrap_room": room}, "bootstrap_room") for room in (None, -1, 2**63, [], [1], [4, 4])),
        ("decode", {"disagg_prefill_dp_rank": -1}, "disagg_prefill_dp_rank"),
        ("decode", {"routed_dp_rank": 1}, "routed_dp_rank"),
        ("decode", {"session_params": {"id": "chat"}}, "session_params"),
    ],
)
async def test_a_bad_field_is_named(tiny_model, role, fields, field):
    service, engine = scripted_service(tiny_model, disaggregation_mode=role)
    with pytest.raises(InvalidRequestError) as caught:
        await service.submit(call(**fields))
    assert caught.value.field == field and not engine.submits


async def test_a_health_probe_and_a_single_token_need_no_peer(tiny_model):
    service, engine = scripted_service(tiny_model, disaggregation_mode="prefill")
    await service.submit(call(bootstrap_host="2.2.2.2", bootstrap_room=[0, 0]))
    await service.submit(call(**dict.fromkeys(PAIRED), sampling_params={"max_new_tokens": 1}))
    assert [each.bootstrap for submit in engine.submits for each in submit] == [None] * 4


@pytest.mark.parametrize(("role", "start"), [("prefill", 0), ("decode", None)])
async def test_only_the_prefill_worker_returns_prompt_logprobs(tiny_model, role, start):
    service, engine = instant_service(tiny_model, role)
    await service.submit(call(input_ids=[5, 6], return_logprob=True, logprob_start_len=0))
    assert engine.submits[0][0].logprobs.prompt_start == start


async def test_a_decode_worker_starts_no_reply_before_the_first_token(tiny_model):
    service, engine = scripted_service(tiny_model, disaggregation_mode="decode")
    submitting = asyncio.create_task(service.submit(call(input_ids=[5], rid="r", stream=True)))
    await settle(lambda: engine.live)
    engine.emit("r", [], Aborted("The peer has gone.", 500))
    with pytest.raises(RequestError, match="has gone"):
        await submitting


@pytest.mark.parametrize("fields", [{"input_ids": [[5], [5] * 5000]}, {"lora_path": "absent"}, {"rid": ["a", "a"]}, {}])
async def test_a_refusal_ends_every_peer_with_its_cause(tiny_model, fields):
    service, engine = scripted_service(tiny_model, disaggregation_mode="prefill")
    if not fields:
        await service.drain()
    with pytest.raises(RequestError) as caught:
        await service.submit(call(2, **fields))
    assert rooms(engine.refused) == [10, 11, 12, 13]
    error = caught.value
    assert {(each.reason.message, each.reason.status) for each in engine.refused} == {(error.message, error.status)}


@pytest.mark.parametrize("leaves", [False, True])
async def test_an_abort_during_tokenization_ends_the_peer(tiny_model, slow_tokenizer, leaves):
    service, engine = scripted_service(tiny_model, disaggregation_mode="decode")
    submitting = asyncio.create_task(service.submit(call(input_ids=None, text=LONG_TEXT, rid="r")))
    await settle(slow_tokenizer[0].is_set)
    submitting.cancel() if leaves else service.abort(AbortReq("r"))
    await asyncio.wait([submitting])
    reason = ABANDONED if leaves else ABORTED_ON_REQUEST
    assert [(each.bootstrap.room, each.reason) for each in engine.refused] == [(10, reason)]


@pytest.mark.parametrize("outcome", ["sent", "abandoned"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_peers_are_kept_waiting_during_tokenization(tiny_model, slow_tokenizer, role, outcome):
    (service, engine), (entered, release) = instant_service(tiny_model, role), slow_tokenizer
    submitting = asyncio.create_task(service.submit(call(1500, input_ids=None, text=LONG_TEXT)))
    await settle(entered.is_set)
    assert [each.room for group in engine.expected.values() for each in group] == list(range(10, 1510))
    release.set() if outcome == "sent" else submitting.cancel()
    await asyncio.wait([submitting])
    assert (engine.expected, sum(map(len, engine.submits))) == ({}, 1500 if outcome == "sent" else 0)


async def test_a_prefill_replica_is_chosen_by_room_unless_one_is_named(tiny_model):
    service, engines = scripted_replicas(tiny_model, 2, disaggregation_mode="prefill")
    await service.submit(call(bootstrap_room=[3, 8]))
    await service.submit(call(bootstrap_room=[4, 6], routed_dp_rank=1))
    await service.submit(call(bootstrap_room=[10, 12], data_parallel_rank=1))
    with pytest.raises(InvalidRequestError):
        await service.submit(call(bootstrap_room=[21, 20], lora_path="absent"))
    assert [list(map(rooms, engine.submits)) for engine in engines] == [[[8], [10, 12]], [[3], [4, 6]]]
    assert [rooms(engine.refused) for engine in engines] == [[20], [21]]
    assert [engine.args.disaggregation_bootstrap_port for engine in engines] == [8998, 8999]
