"""The client that sends a benchmark's requests to one OpenAI-compatible server."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Final

import msgspec

from headrace.clients.bench.endpoint import BlockingClient
from headrace.clients.bench.errors import BenchmarkError, RefusedError
from headrace.clients.bench.extensions import Extensions, negotiate
from headrace.clients.bench.reply import Reply
from headrace.clients.bench.workloads import random_tokens
from headrace.clients.remote import TIMEOUT_SECONDS
from headrace.clients.remote_replies import Frame, Models, decode_frame

_DONE: Final = b"[DONE]"


class Client:
    """Sends greedy requests to one server. Thread-safe."""

    def __init__(
        self, url: str, *, model: str | None = None, key: str | None = None, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        self.endpoint = BlockingClient(url, key, timeout)
        self.model = model or self._first_model()
        self.extensions = Extensions()

    def detect_extensions(self, stream: bool) -> None:
        """Finds which protocol extensions the server accepts, with a few short requests that also warm it up."""

        def attempt(extensions: Extensions) -> None:
            self._send(extensions.route, extensions.body(random_tokens(8), stream) | {"max_tokens": 4}, stream)

        self.extensions = negotiate(attempt)

    def generate(self, prompt: list[int], max_tokens: int, *, stream: bool = False, **fields: Any) -> Reply:
        """Asks for exactly `max_tokens` tokens, so that every server does the same work."""
        body = self.extensions.body(prompt, stream) | {"max_tokens": max_tokens} | fields
        reply = self._send(self.extensions.route, body, stream)
        # If the server reports no usage, infer the token counts from the request where that is possible.
        if reply.prompt_tokens is None and self.extensions.token_ids:
            reply = replace(reply, prompt_tokens=len(prompt))
        if reply.output_tokens is None and reply.finish_reason == "length":
            reply = replace(reply, output_tokens=max_tokens)
        return reply

    def chat(self, question: str, max_tokens: int = 48, **fields: Any) -> Reply:
        """Sends one chat message without streaming. The scripts in benchmarks/ use this to check a server's text."""
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens} | fields
        return self._send("/v1/chat/completions", body, stream=False)

    def _first_model(self) -> str:
        try:
            with self.endpoint.open("/v1/models") as response:
                models = msgspec.json.decode(response.read(), type=Models).data
        except RefusedError as error:
            raise RefusedError(f"{error} (check the URL and --api-key, or name the model with --model)") from None
        if not models:
            raise BenchmarkError(f"{self.endpoint.url} lists no model. Name one with --model.")
        return models[0].id

    def _send(self, route: str, fields: dict[str, Any], stream: bool) -> Reply:
        with self.endpoint.open(route, {"model": self.model, "temperature": 0, "stream": stream} | fields) as response:
            if stream and "event-stream" not in response.headers.get("Content-Type", ""):
                raise BenchmarkError(f"{self.endpoint.url} did not stream its reply. Try --no-stream.")
            # Chunks are timestamped on arrival and decoded later, so that decoding never delays a timestamp.
            events = list(_events(response)) if stream else [(0.0, response.read())]
            ended = time.perf_counter()
            frames = [(arrived, self._checked(decode_frame(data))) for arrived, data in events if data != _DONE]
        reply = Reply.gather(frames, ended, stream)
        ended_cleanly = any(frame.choices for _, frame in frames) and (not stream or events[-1][1] == _DONE)
        if reply.finish_reason in ("abort", "error") or not (reply.finish_reason or ended_cleanly):
            raise BenchmarkError(f"{self.endpoint.url} ended a reply before it was finished.")
        return reply

    def _checked(self, frame: Frame) -> Frame:
        if frame.error:
            raise RefusedError(f"{self.endpoint.url} reported an error: {self.endpoint.quote(str(frame.error))}")
        return frame


def _events(lines: Iterable[bytes]) -> Iterator[tuple[float, bytes]]:
    for line in lines:
        if line.startswith(b"data:") and (data := line[5:].strip()):
            yield time.perf_counter(), data
            if data == _DONE:
                return
