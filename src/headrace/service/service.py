"""One async API over an engine. Nothing reaches the engine unless it has been checked here."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Final, TypeVar

from headrace.core.config import ServerArgs
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import Aborted, AbortReq, ControlReply, FlushReq
from headrace.engine.launch import launch_engine
from headrace.service import limits
from headrace.service.call import Call, Conversation
from headrace.service.dispatcher import Dispatcher, Launch
from headrace.service.generation import Choice, Generation
from headrace.service.ids import name_samples
from headrace.service.limits import check_limit
from headrace.service.prompts import Prompter, ReadyPrompt, effort
from headrace.service.reports import Reports
from headrace.service.sampling import Sampling, SamplingRules

T = TypeVar("T")

_SHUTTING_DOWN: Final = Aborted("The server is shutting down.", 503)

# Below this `effort`, waking a thread on a busy machine costs more than the work does.
_INLINE_EFFORT: Final = 2000
_TEXT_THREADS: Final = 4


class Service:
    """Making one loads the model, and blocks. After that, call it only on `loop`."""

    def __init__(self, args: ServerArgs, loop: asyncio.AbstractEventLoop, launch: Launch = launch_engine) -> None:
        started_at = time.time()
        self.args = args
        self._loop = loop
        self._dispatcher = Dispatcher(args, loop, launch)
        self.info = self._dispatcher.engine.info
        self.stats = self._dispatcher.stats
        self.reports = Reports(args, self._dispatcher, started_at)
        self._text_threads = ThreadPoolExecutor(_TEXT_THREADS, thread_name_prefix="headrace-text")
        self._stopping = False
        try:
            self._prompter = Prompter(args, self.info)
            self._rules = SamplingRules(args, self.info.model, self._eos_token_ids())
        except BaseException:
            self.close()
            raise

    @property
    def failure(self) -> str | None:
        """Why no request can be served, if none can."""
        return _SHUTTING_DOWN.message if self._stopping else self._dispatcher.engine.failure

    async def submit(self, call: Call) -> Generation:
        """Return once the engine has taken the whole call, so that any refusal comes before a reply starts."""
        self._check_serving()
        samplings = self._resolve_sampling(call)
        generation = self._open(call, samplings)
        try:
            prompts = await self._prepare(generation, call, samplings)
        except Exception:
            self._dispatcher.discard(generation)
            raise
        except BaseException:  # the caller has left
            generation.close()
            raise
        try:
            self._dispatcher.send(generation, prompts)
            await generation.acceptance()
        except BaseException:
            generation.close()
            raise
        return generation

    def abort(self, abort: AbortReq) -> None:
        self._dispatcher.abort(abort)

    async def flush_cache(self, timeout: float = 0.0) -> ControlReply:
        self._check_serving()
        if not 0 <= timeout <= limits.MAX_WAIT_SECONDS:
            raise InvalidRequestError(f"`timeout` must be from 0 to {limits.MAX_WAIT_SECONDS} seconds.", "timeout")
        return await self._dispatcher.control(lambda call: FlushReq(call, timeout))

    async def tokenize(self, sources: list[str] | list[Conversation], add_special_tokens: bool) -> list[list[int]]:
        size = sum(len(source) if isinstance(source, str) else effort(source) for source in sources)
        check_limit("prompt", len(sources), limits.MAX_SAMPLES, "texts")
        check_limit("prompt", size, limits.MAX_TOKENIZE_SIZE, "characters")
        return await self._work(
            lambda: [self._prompter.tokenize(source, add_special_tokens) for source in sources], size + len(sources)
        )

    async def detokenize(self, sequences: list[list[int]], skip_special_tokens: bool) -> list[str]:
        size = sum(map(len, sequences))
        check_limit("tokens", len(sequences), limits.MAX_SAMPLES, "lists")
        check_limit("tokens", size, limits.MAX_TOKENIZE_SIZE, "tokens")
        return await self._work(
            lambda: [self._prompter.detokenize(ids, skip_special_tokens) for ids in sequences], size + len(sequences)
        )

    def stop(self) -> None:
        """Refuse new calls, and end the live ones with a 503 that their readers will still get."""
        self._stopping = True
        self.abort(AbortReq(abort_all=True, reason=_SHUTTING_DOWN))

    def close(self) -> None:
        """Free the engine. It blocks for the step in flight, and must come before the loop is closed."""
        self._text_threads.shutdown(wait=False, cancel_futures=True)
        self._dispatcher.engine.close()

    def _check_serving(self) -> None:
        if (failure := self.failure) is not None:
            raise RequestError(failure, 503)

    def _eos_token_ids(self) -> frozenset[int]:
        model = self.info.model
        candidates = (*model.eos_token_ids, self._prompter.tokenizer.eos_token_id)
        return frozenset(token for token in candidates if token is not None and 0 <= token < model.vocab_size)

    def _resolve_sampling(self, call: Call) -> list[Sampling]:
        check_limit("text", len(call.prompts), limits.MAX_SAMPLES, "prompts")
        if not call.prompts:
            raise InvalidRequestError("`text` is empty.", "text")
        distinct = {id(prompt.sampling): prompt.sampling for prompt in call.prompts}
        resolved = {key: self._rules.resolve(given, call) for key, given in distinct.items()}
        samplings = [resolved[id(prompt.sampling)] for prompt in call.prompts]
        if any(sampling.n != samplings[0].n for sampling in resolved.values()):
            raise InvalidRequestError("`n` must be the same for every prompt of a batch.", "n")
        check_limit("n", samplings[0].n * len(samplings), limits.MAX_SAMPLES, "samples over all prompts")
        return samplings

    def _open(self, call: Call, samplings: list[Sampling]) -> Generation:
        n, version = samplings[0].n, self._dispatcher.snapshot.weight_version
        names, samples = name_samples(call, n)
        choices = [
            Choice(index, rid, parents, samplings[index // n], version) for index, (rid, parents) in enumerate(samples)
        ]
        generation = Generation(choices, names, call.stream, self._prompter.tokenizer, self._dispatcher.withdraw)
        self._dispatcher.open(generation)
        return generation

    async def _prepare(self, generation: Generation, call: Call, samplings: list[Sampling]) -> list[ReadyPrompt]:
        """Tokenize the prompts. If the call is aborted meanwhile, give up at once with none."""
        wanted = takewhile(lambda _: not generation.finished, zip(call.prompts, samplings, strict=True))
        cost = sum(effort(prompt.source) for prompt in call.prompts)
        cost += _INLINE_EFFORT * any(sampling.stop.regexes for sampling in samplings)
        job = self._work(lambda: self._prompter.prepare(wanted), cost)
        try:
            if not job.done():
                job.add_done_callback(lambda _: generation.wake())
                await generation.until(lambda: job.done() or generation.finished)
            return [] if generation.finished else job.result()
        finally:
            job.cancel()

    def _work(self, task: Callable[[], T], cost: int) -> asyncio.Future[T]:
        if cost >= _INLINE_EFFORT:
            return self._loop.run_in_executor(self._text_threads, task)
        done: asyncio.Future[T] = self._loop.create_future()
        try:
            done.set_result(task())
        except Exception as error:
            done.set_exception(error)
        return done
