import pytest

from headrace import InvalidRequestError, RequestError
from headrace.core.messages import AbortReq, ReachedLength
from headrace.service.protocol.call import Call, Prompt
from tests.service.scripted import scripted_service, settle

pytestmark = pytest.mark.anyio


def call(rid, source=(5,), n=1, **fields):
    return Call(prompts=[Prompt(source=list(source), sampling={"n": n})], rid=rid, **fields)


async def test_large_calls_are_refused_first_and_room_returns_when_a_reply_has_been_read(tiny_model):
    service, engine = scripted_service(tiny_model, max_request_memory=6 << 20)
    first, second = [await service.submit(call(rid, n=4096)) for rid in "ab"]
    with pytest.raises(RequestError, match="--max-request-memory") as refusal:
        await service.submit(call("c", n=4096))
    assert refusal.value.status == 503
    small = await service.submit(call("small"))
    service.abort(AbortReq(abort_all=True))
    await settle(lambda: first.finished and second.finished and small.finished)
    assert service.budget.used > 4 << 20
    for generation in (first, second, small):
        generation.close()
    assert (service.budget.used, engine.live) == (0, {})


async def test_a_call_that_is_refused_or_left_holds_nothing(tiny_model):
    service, engine = scripted_service(tiny_model)
    left = await service.submit(call("left", n=1000))
    for refused in (call("left"), call("empty", source=()), call("foreign", source=[10**6])):
        with pytest.raises(InvalidRequestError):
            await service.submit(refused)
    left.close()
    await settle(lambda: left.finished)
    assert (service.budget.used, engine.live) == (0, {})


async def test_output_that_gathers_past_the_budget_ends_its_own_call_only(tiny_model):
    service, engine = scripted_service(tiny_model, max_request_memory=1 << 20)
    small, *large = [await service.submit(call(rid, stream=True)) for rid in ("small", "a", "b", "c")]
    for rid in "abc":
        engine.emit(rid, [9] * 10_000)
    await settle(lambda: large[2].finished)
    assert [generation.failure and generation.failure.status for generation in large] == [None, None, 503]
    engine.emit("small", [9], ReachedLength(1))
    assert [delta.tokens for delta in await small.result()] == [[9]]
