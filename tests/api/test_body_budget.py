"""The memory budget for request bodies, with a small limit, in process."""

import asyncio
import gzip

import pytest

from headrace.api import body_budget
from tests.service.scripted import settle

pytestmark = pytest.mark.anyio

MIB = 1 << 20
PROMPT = b'{"prompt": "a"}'


async def test_a_full_budget_refuses_large_bodies_and_serves_small_ones(connect, monkeypatch):
    monkeypatch.setattr(body_budget, "MAX_UNPARSED_BYTES", MIB)
    monkeypatch.setattr(body_budget, "WAIT_SECONDS", 0)
    monkeypatch.setattr("headrace.api.http.body.receive._STALL_SECONDS", 3600)
    http, _ = connect()
    begun, go_on = asyncio.Event(), asyncio.Event()

    async def slowly():
        begun.set()
        await go_on.wait()
        yield PROMPT.ljust(MIB)

    upload = asyncio.create_task(http.post("/tokenize", content=slowly(), headers={"content-length": str(MIB)}))
    await begun.wait()
    plain = await http.post("/tokenize", content=PROMPT.ljust(MIB))
    packed = await http.post(
        "/tokenize", content=gzip.compress(PROMPT.ljust(MIB)), headers={"content-encoding": "gzip"}
    )
    assert (plain.status_code, plain.headers["retry-after"], packed.status_code) == (503, "1", 503)
    assert (await http.post("/tokenize", content=PROMPT)).status_code == 200
    go_on.set()
    assert (await upload).status_code == (await http.post("/tokenize", content=PROMPT.ljust(MIB))).status_code == 200


async def test_a_waiting_request_counts_against_the_service_s_budget_and_an_abort_does_not(connect, monkeypatch):
    monkeypatch.setattr(body_budget, "MAX_UNPARSED_BYTES", MIB)
    http, engine = connect(max_request_memory=12 * MIB)
    large = b'{"input_ids": [5]}'.ljust(MIB - 4096)
    live = []
    for _ in range(2):
        live.append(asyncio.create_task(http.post("/generate", content=large)))
        await settle(lambda: len(engine.live) == len(live))
    refusal = await http.post("/generate", content=large)
    assert refusal.status_code == 503 and "--max-request-memory" in refusal.text
    await http.post("/abort_request", content=b'{"abort_all": true}'.ljust(MIB))
    assert [response.status_code for response in await asyncio.gather(*live)] == [200, 200]


async def test_a_burst_larger_than_the_budget_takes_turns(connect, monkeypatch):
    monkeypatch.setattr(body_budget, "MAX_UNPARSED_BYTES", MIB)
    monkeypatch.setattr(body_budget, "WAIT_SECONDS", 120)
    http, _ = connect()
    burst = [http.post("/tokenize", content=PROMPT.ljust(MIB)) for _ in range(5)]
    assert [response.status_code for response in await asyncio.gather(*burst)] == [200] * 5
