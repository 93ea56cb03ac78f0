import asyncio
import json
from itertools import chain, repeat

import httpx
import pytest

from headrace.api.http.app import create_app
from headrace.core.messages import Stopped
from headrace.text.tokenizer import load_tokenizer
from tests.api.test_reply_schemas import check
from tests.service.scripted import scripted_service, settle

EOS = 2
STOPPED = Stopped(EOS)


def _path(route):
    return route if route.startswith("/v1/") else f"/v1/responses{route}"


class Scripted:
    """The application over a scripted engine with a context of 4,096 tokens."""

    def __init__(self, folder, tokenizer, **args):
        self.service, self.engine = scripted_service(folder, **args)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(self.service)), base_url="http://a")
        self.tokenizer = tokenizer
        self.requests = []  # what reached the engine during the last `post`

    @property
    def prompts(self):
        return [self.tokenizer.decode(request.prompt, skip_special_tokens=False) for request in self.requests]

    async def post(self, route="", says=("Yes.",), reason=STOPPED, headers=None, **body):
        """The model answers each prompt with the next of `says`, and then with the last one again."""
        reply = asyncio.create_task(self.http.post(_path(route), json=body, headers=headers))
        self.requests, texts = [], chain(says, repeat(says[-1]))
        while True:
            await settle(lambda: self.engine.live or reply.done())
            if reply.done():
                return reply.result()
            (request,) = self.engine.live.values()
            self.requests.append(request)
            steps = [([token], None) for token in self.tokenizer.encode(next(texts), False)]
            for step in (*steps, ([EOS] if reason == STOPPED else [], reason)):
                if self.engine.live.get(request.rid) is request:  # unless the server has aborted it
                    self.engine.emit(request.rid, *step)
                for _ in range(8):  # turns of the loop, in which a stream reads the token
                    await asyncio.sleep(0)

    async def reply(self, route="", **fields):
        """Returns the body of a successful reply, or the events of a stream."""
        response = await self.post(route, **fields)
        assert response.status_code == 200, response.text
        if fields.get("stream"):
            return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]
        return response.json()

    async def checked(self, route="", **fields):
        """Returns the reply or each of its events, after validating them against `/openapi.json`."""
        document = (await self.http.get("/openapi.json")).json()
        return check(document, _path(route), await self.post(route, **fields))

    async def prompt(self, **fields):
        await self.reply(**fields)
        return self.prompts[0]

    async def refusal(self, route="", status=400, **fields):
        response = await self.post(route, **fields)
        assert response.status_code == status, response.text
        return response.json()["error"]["message"]


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


@pytest.fixture
def launch(tiny_model, tiny_tokenizer):
    return lambda **args: Scripted(tiny_model, tiny_tokenizer, **args)


@pytest.fixture
async def app(launch):
    return launch()
