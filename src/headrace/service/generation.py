"""A live call, as its reader sees it. All of it runs on the service's event loop."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Self

from msgspec import Struct

from headrace.core.errors import RequestError
from headrace.core.messages import Aborted, Ending, GenerateReq, Output
from headrace.core.sampling import TokenLogprob
from headrace.service.output_text import OutputText
from headrace.service.sampling import Sampling
from headrace.text.tokenizer import Tokenizer


class Choice:
    """One sample of one prompt. Output gathers here until it is read, so a slow reader holds up nobody."""

    def __init__(self, index: int, rid: str, parents: tuple[str, ...], sampling: Sampling, weight_version: str) -> None:
        self.index = index
        self.rid = rid
        self.parents = parents
        self.sampling = sampling
        self.prompt_index, self.sample_index = divmod(index, sampling.n)
        self.request: GenerateReq | None = None  # until it is sent, and for good if it is aborted before that
        self.accepted = False
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.num_retractions = 0
        self.weight_version = weight_version
        self.prompt_logprobs: list[TokenLogprob] = []
        self.ending: Ending | None = None
        self.first_token_at = 0.0
        self.last_output_at = 0.0
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._text: OutputText | None = None
        self._read = False

    @property
    def prompt_ids(self) -> list[int]:
        return self.request.prompt if self.request else []

    @property
    def failure(self) -> RequestError | None:
        """The error that ended it. An abort that someone asked for is none."""
        reason = self.ending.reason if self.ending else None
        if isinstance(reason, Aborted) and reason.status is not None:
            return RequestError(reason.message, reason.status)
        return None

    def add(self, output: Output, now: float) -> None:
        if not self.completion_tokens:
            self.first_token_at = now
        self.last_output_at = now
        self.completion_tokens += len(output.tokens)
        self.cached_tokens = output.cached_tokens
        self.num_retractions = output.num_retractions
        self.weight_version = output.weight_version
        self.ending = output.ending
        self._tokens += output.tokens
        if output.logprobs:
            self._logprobs += output.logprobs
        if output.prompt_logprobs:
            self.prompt_logprobs += output.prompt_logprobs

    def take(self, tokenizer: Tokenizer) -> "Delta":
        delta = Delta(self, not self._read, self._take_text(tokenizer), self._tokens, self._logprobs)
        self._tokens, self._logprobs, self._read = [], [], True
        return delta

    def _take_text(self, tokenizer: Tokenizer) -> str:
        if self._text is None:
            self._text = OutputText(tokenizer, self.prompt_ids, self.sampling.stop, self.sampling.trim_stop)
        if self.ending is None:
            return self._text.advance(self._tokens)
        text, self._text = self._text, None
        return text.finish(self._tokens, self.ending.reason)


class Delta(Struct, gc=False):
    """What a choice has gained since the last read. `choice` moves on at the reader's next `await`."""

    choice: Choice
    first: bool
    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob]


class Generation:
    """The choices of one call, prompt-major. Leaving its `with` block aborts those that are unfinished."""

    def __init__(
        self,
        choices: list[Choice],
        names: list[str],
        stream: bool,
        tokenizer: Tokenizer,
        withdraw: Callable[["Generation"], None],
    ) -> None:
        self.choices = choices
        self.names = names  # every id that it answers to; the first covers all its choices
        self.stream = stream
        self.tokenizer = tokenizer
        self.arrived_at = time.monotonic()
        self._withdraw = withdraw
        self._unaccepted = self._unfinished = len(choices)
        self._failure: RequestError | None = None
        self._unread: dict[int, Choice] = {}
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def close(self) -> None:
        if not self.finished:
            self._withdraw(self)

    async def read(self) -> list[Delta]:
        """Wait for new output, however much has gathered. Empty once every ending has been read."""
        await self.until(lambda: bool(self._unread) or self.finished)
        unread, self._unread = self._unread, {}
        return self._take(unread.values())

    async def result(self) -> list[Delta]:
        """Wait for the whole of every choice. The first failure is raised."""
        await self._succeed(lambda: self.finished)
        return self._take(self.choices)

    async def acceptance(self) -> None:
        """Wait until the engine has queued or ended every choice. The first refusal is raised."""
        await self._succeed(lambda: not self._unaccepted)

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    def accept(self, choice: Choice) -> None:
        if not choice.accepted:
            choice.accepted = True
            self._unaccepted -= 1
            if not self._unaccepted:
                self.wake()

    def add(self, choice: Choice, output: Output, now: float) -> None:
        choice.add(output, now)
        self._unread[choice.index] = choice
        if output.ending is not None:
            self.accept(choice)
            self._unfinished -= 1
            self._failure = self._failure or choice.failure
        if self.stream or self.finished or self._failure:
            self.wake()

    async def _succeed(self, condition: Callable[[], bool]) -> None:
        await self.until(lambda: self._failure is not None or condition())
        if self._failure is not None:
            raise self._failure

    def _take(self, choices: Iterable[Choice]) -> list[Delta]:
        return [choice.take(self.tokenizer) for choice in choices]
