"""What reaches the engine, for the cases that a real model cannot be made to show."""

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from headrace import InvalidRequestError, RequestError
from headrace.core.messages import ReachedLength
from headrace.service.dispatch import sessions
from headrace.service.dispatch.sessions import SessionOptions
from headrace.service.protocol import limits
from headrace.service.protocol.call import Call, Prompt, SessionParams
from tests.service.scripted import scripted_service, settle

pytestmark = pytest.mark.anyio

BOS, RED = 1, 2382


async def turn(service, engine, source, rid, after=None, session="s"):
    """Return the turn's whole prompt. Its output is token 9."""
    call = Call(prompts=[Prompt(source=source, sampling={})], rid=rid, session=SessionParams(id=session, rid=after))
    generation = await service.submit(call)
    engine.emit(rid, [9], ReachedLength(1))
    await generation.result()
    return engine.submits[-1][0].prompt


async def test_an_extension_loses_the_bos_that_a_tokenizer_adds(tiny_model, tmp_path):
    tokenizer = Tokenizer.from_file(f"{tiny_model}/tokenizer.json")
    tokenizer.post_processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", BOS)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    service, engine = scripted_service(str(tmp_path))
    service.open_session(SessionOptions(session_id="s"))
    assert await turn(service, engine, " red", "a") == [BOS, RED]
    for source in (" red", [BOS, RED], [RED]):
        assert await turn(service, engine, source, "b", after="a") == [BOS, RED, 9, RED]


async def test_a_marker_that_opens_each_chat_turn_is_kept_although_the_config_calls_it_bos(tiny_model):
    service, engine = scripted_service(tiny_model)
    service.open_session(SessionOptions(session_id="s"))
    await turn(service, engine, [BOS, RED], "a")
    assert await turn(service, engine, [BOS, RED], "b", after="a") == [BOS, RED, 9, BOS, RED]


async def test_sessions_are_bounded_in_number_and_in_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SESSION_BYTES", 4000)
    service, engine = scripted_service(tiny_model, max_sessions=2)
    first, second = (service.open_session(SessionOptions()) for _ in range(2))
    with pytest.raises(RequestError, match="2 sessions are open"):
        service.open_session(SessionOptions())
    await turn(service, engine, [5] * 1000, "a", session=first)
    with pytest.raises(RequestError, match="4000 bytes") as error:
        await turn(service, engine, [5], "b", session=second)
    service.close_session(first)
    assert (error.value.status, await turn(service, engine, [5], "b", session=second)) == (503, [5])


async def test_a_session_times_out_only_between_turns(tiny_model):
    service, engine = scripted_service(tiny_model)
    service.open_session(SessionOptions(session_id="s", streaming=True, timeout=1e-9))
    await service.submit(Call(prompts=[Prompt(source=[5], sampling={})], rid="a", session=SessionParams(id="s")))
    service.open_session(SessionOptions(streaming=True, timeout=0.001))
    await settle(lambda: engine.unpinned)
    with pytest.raises(InvalidRequestError, match="already open"):
        service.open_session(SessionOptions(session_id="s"))
    engine.emit("a", [9], ReachedLength(1))
    await settle(lambda: engine.submits[0][0].pin in engine.unpinned)
    with pytest.raises(InvalidRequestError, match="timed out"):
        await service.submit(Call(prompts=[Prompt(source=[5], sampling={})], rid="a", session=SessionParams(id="s")))


async def test_only_long_idle_sessions_are_evicted_longest_idle_first(tiny_model, monkeypatch):
    service, engine = scripted_service(tiny_model, max_sessions=3)
    for name in ("busy", "used", "abandoned"):
        service.open_session(SessionOptions(session_id=name))
    await service.submit(Call(prompts=[Prompt(source=[5], sampling={})], session=SessionParams(id="busy")))
    await turn(service, engine, [5], "a", session="used")
    with pytest.raises(RequestError, match="3 sessions are open"):
        service.open_session(SessionOptions())
    monkeypatch.setattr(sessions, "IDLE_SECONDS", 0)
    service.open_session(SessionOptions(session_id="new"))
    for name in ("busy", "used"):
        await turn(service, engine, [5], "b", session=name)
    with pytest.raises(InvalidRequestError, match="no open session"):
        await turn(service, engine, [5], "b", session="abandoned")
