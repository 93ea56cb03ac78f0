"""The few OpenAI calls that the benchmark makes."""

import http.client
import json
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit


class BenchmarkError(Exception):
    """The run cannot give figures that mean anything."""


def call(url: str, route: str, body: dict[str, Any] | None = None) -> Any:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=1800)) as connection:
        if body is None:
            connection.request("GET", route)
        else:
            connection.request("POST", route, json.dumps(body).encode(), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        data = reply.read()
    if reply.status != 200:
        raise BenchmarkError(f"{url}{route} answered {reply.status}: {data[:300].decode(errors='replace')}")
    return json.loads(data)


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._model = call(url, "/v1/models")["data"][0]["id"]

    def generate(self, prompt: list[int], count: int) -> None:
        """Draws exactly `count` tokens, so that every server does the same work."""
        usage = self._greedy("/v1/completions", prompt=prompt, max_tokens=count, ignore_eos=True)["usage"]
        if usage["prompt_tokens"] != len(prompt) or usage["completion_tokens"] != count:
            raise BenchmarkError(f"{self._url} was sent {len(prompt)} tokens and asked for {count}, but did {usage}")

    def ask(self, question: str) -> str:
        reply = self._greedy("/v1/chat/completions", messages=[{"role": "user", "content": question}], max_tokens=48)
        return str(reply["choices"][0]["message"]["content"])

    def _greedy(self, route: str, **fields: Any) -> Any:
        return call(self._url, route, {"model": self._model, "temperature": 0, **fields})
