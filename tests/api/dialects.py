"""A valid request for each route that generates."""

import asyncio

from tests.service.scripted import settle

_HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/generate": {"text": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": _HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": _HI, "max_tokens": 9},
}


async def exchange(http, engine, path, body, tokens, finish):
    """Return the reply, and the requests that reached the engine, each of which wrote `tokens` and ended."""
    reply = asyncio.create_task(http.post(path, json=body))
    await settle(lambda: engine.live or reply.done())
    requests = list(engine.live.values())
    for request in requests:
        engine.emit(request.rid, tokens, finish)
    return await reply, requests
