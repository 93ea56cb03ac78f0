"""Aborts of a call that has too many samples to end in one go."""

import pytest

from headrace.core.messages import AbortReq
from tests.service.scripted import scripted_service, settle
from tests.service.test_service import call

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("prompts", "n"), [(1024, 1), (512, 2)])
async def test_an_abort_of_one_prompt_does_not_search_the_whole_call(tiny_model, monkeypatch, prompts, n):
    service, engine = scripted_service(tiny_model)
    generation = await service.submit(call(*[[5]] * prompts, sampling={"n": n}, rid="r"))
    sent, searched = [], []
    monkeypatch.setattr(engine, "send", sent.append)
    monkeypatch.setattr(AbortReq, "matches", lambda *_: searched.append(None))
    aborts = [AbortReq(f"r_{index}") for index in range(prompts)]
    for abort in aborts:
        service.abort(abort)
    await settle(lambda: len(sent) >= prompts)
    assert (sent, len(searched), generation.finished) == (aborts, 0, False)


@pytest.mark.parametrize(("rid", "ended"), [("r", 1200), ("r_1", 600)])
async def test_an_abort_of_many_samples_goes_in_slices(tiny_model, monkeypatch, rid, ended):
    service, engine = scripted_service(tiny_model)
    await service.submit(call([5], [6], sampling={"n": 600}, rid="r"))
    sent, send = [], engine.send
    monkeypatch.setattr(engine, "send", lambda message: sent.append(message) or send(message))
    service.abort(AbortReq(rid))
    await settle(lambda: service.stats.aborted_requests.total() == ended)
    assert sent[0].limit and len(engine.live) == 1200 - ended
