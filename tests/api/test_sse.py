"""A stream whose call is accepted or refused only after its headers have gone."""

import asyncio
from unittest.mock import Mock

import pytest

from headrace import RequestError
from headrace.api.http.reply import sse
from headrace.api.http.reply.sse import EventSource, event_stream

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def failure(error):
    return [{"error": error.message}]


async def test_an_early_refusal_has_its_status_and_a_late_one_is_the_last_frame(monkeypatch):
    may_refuse, sent = asyncio.Event(), []

    async def refuse():
        await may_refuse.wait()
        raise RequestError("No.", 503)

    async def send(message):
        sent.append(message.get("status") or message["body"])
        if len(sent) == 2:
            may_refuse.set()

    with monkeypatch.context() as patch:
        patch.setattr(sse, "STATUS_SECONDS", 0)
        await (await event_stream(refuse(), failure))({}, None, send)
    assert sent == [200, b": working\n\n", b'data: {"error":"No."}\n\n', b"data: [DONE]\n\n"]
    with pytest.raises(RequestError, match="No"):
        await event_stream(refuse(), failure)


@pytest.mark.parametrize("turns", range(1, 5))
async def test_a_call_ends_whenever_its_client_leaves(turns):
    generation, opened = Mock(), []

    async def open_stream():
        opened.append(True)
        return EventSource(generation, asyncio.Event().wait)

    async def respond():
        await (await event_stream(open_stream(), failure))({}, None, lambda message: asyncio.sleep(0))

    task = asyncio.create_task(respond())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert generation.close.call_count == len(opened)
