"""Compiles grammars in the background, and remembers the results."""

import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Final, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.constraint import Constraint, Grammar, Thinking
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.text.grammar.jobs import Job, Jobs, Waiter
from headrace.text.grammar.limits import GrammarError, check_grammar, refusal
from headrace.text.grammar.thinking import MarkerMasks, SleepingConstraint
from headrace.text.tokenizer import Tokenizer
from headrace.utils.cancellation import run_cancellable
from headrace.utils.lru import Lru

if TYPE_CHECKING:
    from headrace.text.grammar.matcher import CompiledGrammar, Vocabulary

MAX_CACHED: Final = 256
MAX_CACHED_BYTES: Final = 128 << 20
MAX_LIVE_BYTES: Final = 1 << 30  # of the compiled grammars that requests or the cache hold
THREADS: Final = 2  # so that one slow grammar holds up no other
COMPILE_SECONDS: Final = 60.0  # from when a thread takes the grammar
_QUIET_SECONDS: Final = 2.0


class _Compiled(Struct, frozen=True):
    grammar: "CompiledGrammar | None"
    masks: MarkerMasks | None

    def start(self, thinking: Thinking | None) -> Constraint:
        matcher = self.grammar.start() if self.grammar else None
        if self.masks and thinking:
            return SleepingConstraint(self.masks, thinking, matcher)
        assert matcher is not None
        return matcher


_Outcome: TypeAlias = _Compiled | str  # or the message that refuses it


class GrammarCompiler:
    """Safe from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._model = tokenizer, vocab_size, eos_token_ids
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._lock = threading.Lock()
        self._cache: Lru[Grammar, _Outcome] = Lru(MAX_CACHED_BYTES, MAX_CACHED)
        self._jobs = Jobs()
        self._threads = 0
        self._live_bytes = 0
        self._freed: SimpleQueue[int] = SimpleQueue()  # finalizers run anywhere, so they must not take the lock

    def compile(self, grammar: Grammar, call: str = "") -> Future[Constraint]:
        """Returns at once. A bad grammar fails the future with an `InvalidRequestError`."""
        waiter: Waiter = Future()
        shared = _shared(grammar)
        with self._lock:
            outcome = self._cache.get(shared)
            if outcome is None:
                self._enqueue(shared, call, waiter, grammar)
                return waiter
        _answer(waiter, grammar, outcome)
        return waiter

    def warm_up_when_idle(self, activity: Callable[[], object]) -> Callable[[], None]:
        """Indexes the vocabulary once the server is quiet, and returns the function that calls this off.

        llguidance holds the GIL meanwhile, for 0.15 s with 49,000 tokens. At launch that would delay the first token,
        and at the first grammar it would stall every stream. `activity` is None while any request is live, and
        otherwise changes with each request.
        """
        called_off = threading.Event()

        def watch() -> None:
            before = activity()
            while not called_off.wait(_QUIET_SECONDS) and self._vocabulary is None:
                if (now := activity()) is not None and now == before:
                    with suppress(GrammarError):  # The first grammar will report it.
                        self._load_vocabulary()
                    return
                before = now

        threading.Thread(target=watch, name="headrace-grammar-warm-up", daemon=True).start()
        return called_off.set

    def _enqueue(self, grammar: Grammar, call: str, waiter: Waiter, asked: Grammar) -> None:
        if grammar not in self._jobs and self._threads < THREADS:
            try:
                self._start_thread()
            except RuntimeError as error:  # the system has no thread to give, which must not stop the engine
                if not self._threads:
                    waiter.set_exception(error)
                    return
        job = self._jobs.join(grammar, call)
        job.waiters[waiter] = asked
        waiter.add_done_callback(partial(self._forget, job))

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name="headrace-grammar", daemon=True).start()
        self._threads += 1

    def _forget(self, job: Job, waiter: Waiter) -> None:
        if not waiter.cancelled():
            return
        with self._lock:
            job.waiters.pop(waiter, None)
            if not job.waiters:
                self._jobs.close(job)

    def _work(self) -> None:
        while job := self._take():
            # The clock depends on the machine's load, so this is a 503 and is not remembered.
            too_slow = RequestError(f"The grammar did not compile within {COMPILE_SECONDS:g} s.", 503)
            deadline = threading.Timer(COMPILE_SECONDS, self._settle, (job, too_slow))
            try:
                deadline.start()
                outcome: _Outcome | Exception = run_cancellable(partial(self._compile, job.grammar), job.closed)
            except BaseException as error:  # neither a cancellation nor a panic in Rust is an `Exception`
                outcome = error if isinstance(error, Exception) else RuntimeError(str(error))
            deadline.cancel()
            self._settle(job, outcome)

    def _take(self) -> Job | None:
        with self._lock:
            job = self._jobs.start_next()
            if job is None:
                self._threads -= 1
            return job

    def _settle(self, job: Job, outcome: _Outcome | Exception) -> None:
        with self._lock:
            waiters = self._jobs.close(job)
            if not isinstance(outcome, Exception):
                self._cache.put(job.grammar, outcome, _size(job.grammar, outcome))
        for waiter, asked in waiters.items():
            _answer(waiter, asked, outcome)

    def _compile(self, grammar: Grammar) -> _Outcome:
        try:
            check_grammar(grammar)
            vocabulary = self._load_vocabulary()
            masks = vocabulary.marker_masks(grammar.thinking) if grammar.thinking else None
            if compiled := vocabulary.compile(grammar):
                self._count(compiled)
            return _Compiled(compiled, masks)
        except InvalidRequestError as error:
            return error.message
        except GrammarError as error:
            return refusal(grammar.kind, error).message

    def _count(self, compiled: "CompiledGrammar") -> None:
        """A short grammar can compile to a large one, which then waits in the queue with its request."""
        with self._lock:
            while not self._freed.empty():
                self._live_bytes -= self._freed.get()
            if self._live_bytes + compiled.size > MAX_LIVE_BYTES:
                raise RequestError(
                    f"The grammars of unfinished requests hold their limit of {MAX_LIVE_BYTES} bytes.", 503
                )
            self._live_bytes += compiled.size
        weakref.finalize(compiled, self._freed.put, compiled.size)

    def _load_vocabulary(self) -> "Vocabulary":
        from headrace.text.grammar.matcher import Vocabulary  # Importing llguidance would slow the launch.

        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(*self._model)
            return self._vocabulary


def _shared(grammar: Grammar) -> Grammar:
    """Requests that differ only in their budget, or in whether their thought has begun, share one compilation."""
    thinking = grammar.thinking
    return replace(grammar, thinking=Thinking(thinking.start, thinking.end, begun=True)) if thinking else grammar


def _answer(waiter: Waiter, grammar: Grammar, outcome: "_Outcome | Exception") -> None:
    if not waiter.set_running_or_notify_cancel():
        return
    if isinstance(outcome, str):
        waiter.set_exception(InvalidRequestError(outcome, grammar.kind))
    elif isinstance(outcome, Exception):
        waiter.set_exception(outcome)
    else:
        waiter.set_result(outcome.start(grammar.thinking))


def _size(grammar: Grammar, outcome: _Outcome) -> int:
    if isinstance(outcome, str):
        return len(grammar.text) + len(outcome)
    return len(grammar.text) + (outcome.grammar.size if outcome.grammar else 0)
