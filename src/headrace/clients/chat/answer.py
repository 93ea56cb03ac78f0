"""Streams one answer to the screen."""

import time
from typing import Any

import httpx2
import msgspec

from headrace.clients.chat.screen import Screen
from headrace.clients.connection import ModelConnection, ServerError, error_fields
from headrace.clients.remote_replies import Message, Usage, decode_frame


class ContextFullError(ServerError):
    """The conversation exceeds the model's context length."""


class Answer:
    """One streamed answer. The text received so far is kept if `stream` is cancelled."""

    def __init__(self, connection: ModelConnection, screen: Screen) -> None:
        self.text = ""
        self.finish_reason: str | None = None
        self.usage = Usage()
        self._connection = connection
        self._screen = screen
        self._asked_at = time.perf_counter()
        self._first_at = self._last_at = 0.0

    async def stream(self, body: dict[str, Any]) -> None:
        connection = self._connection
        async with connection.open("/v1/chat/completions", msgspec.json.encode(body)) as response:
            if response.status_code != 200:
                raise self._http_error(response.status_code, await response.aread())
            async for event in httpx2.EventSource(response):
                if event.data not in ("", "[DONE]"):
                    self._handle_chunk(event.data)
        if self.finish_reason in (None, "abort", "error"):
            raise ServerError(f"{connection.name} ended the answer before it was finished.")

    def timings(self) -> str:
        tokens, decoding = self.usage.completion_tokens or 0, self._last_at - self._first_at
        parts = [f"{self.usage.prompt_tokens or 0:,} tokens in, {tokens:,} out"] if tokens else []
        if self._first_at:
            parts.append(f"first after {self._first_at - self._asked_at:.2f} s")
        if tokens > 1 and decoding > 0:
            parts.append(f"{(tokens - 1) / decoding:,.1f} tokens/s")
        return "; ".join(parts)

    def _handle_chunk(self, data: str) -> None:
        chunk = decode_frame(data)
        if chunk.error:
            message = self._connection.quote(error_fields(data.encode())["message"])
            raise ServerError(f"{self._connection.name} ended the answer: {message}")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            delta = choice.delta or Message()
            reasoning, text = delta.reasoning_content or delta.reasoning or "", delta.content or ""
            self.finish_reason = choice.finish_reason or self.finish_reason
            self._last_at = time.perf_counter()
            if reasoning or text:
                self._first_at = self._first_at or self._last_at
                self.text += text
                self._screen.reasoning(reasoning)
                self._screen.answer(text)

    def _http_error(self, status: int, content: bytes) -> ServerError:
        error = error_fields(content)
        if error.get("code") == "context_length_exceeded" or "context length" in error["message"]:
            return ContextFullError(self._connection.quote(error["message"]))
        return ServerError(self._connection.refusal(status, content))
