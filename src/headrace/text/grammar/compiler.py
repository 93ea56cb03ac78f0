"""Compiles grammars on background threads, and caches the results."""

import threading
import weakref
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Final, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.constraint import Constraint, Grammar, Thinking
from headrace.core.errors import InvalidRequestError, MessageParts, RequestError
from headrace.text.grammar.jobs import CompileJob, CompileQueue, Waiter
from headrace.text.grammar.limits import GrammarError, check_grammar, invalid_grammar
from headrace.text.grammar.reasoning import ReasoningConstraint, ReasoningMasks
from headrace.text.tokenizer import Tokenizer
from headrace.utils.cancellation import run_cancellable
from headrace.utils.lru import Lru

if TYPE_CHECKING:
    from headrace.text.grammar.matcher import CompiledGrammar, GrammarVocabulary

MAX_CACHED: Final = 256
MAX_CACHED_BYTES: Final = 128 << 20
# The limit on the total size of the compiled grammars that unfinished requests or the cache still refer to.
MAX_LIVE_BYTES: Final = 1 << 30
THREADS: Final = 2  # With two threads, one slow grammar does not hold up the others.
COMPILE_SECONDS: Final = 60.0  # The time limit starts when a thread takes the grammar.


class _Compiled(Struct, frozen=True):
    """The compiled parts of a `Grammar`, which all requests with the same cache key share."""

    grammar: "CompiledGrammar | None"  # None if the request has only a reasoning budget
    masks: ReasoningMasks | None  # the token masks for the reasoning markers; None if the output has no reasoning

    def start(self, thinking: Thinking | None) -> Constraint:
        matcher = self.grammar.start() if self.grammar else None
        if self.masks and thinking:
            return ReasoningConstraint(self.masks, thinking, matcher)
        assert matcher is not None
        return matcher


# The result of a compilation. For an invalid grammar it is the error message, which is cached too.
_Outcome: TypeAlias = _Compiled | MessageParts


class GrammarCompiler:
    """Compiles each distinct grammar once, and gives each request its own constraint. It is thread-safe.

    A grammar that is not in the cache becomes a job in a `CompileQueue`, and all requests for it wait on that job. Up
    to `THREADS` threads start on demand, and exit when the queue is empty. A job is cancelled once the futures of all
    its requests have been cancelled.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._vocabulary_args = tokenizer, vocab_size, eos_token_ids
        self._vocabulary: GrammarVocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._lock = threading.Lock()
        self._cache: Lru[Grammar, _Outcome] = Lru(MAX_CACHED_BYTES, MAX_CACHED)
        self._jobs = CompileQueue()
        self._num_threads = 0
        self._live_bytes = 0
        # The sizes of compiled grammars that have been garbage-collected. The finalizer that reports a size can run in
        # a thread that already holds `_lock`, so it puts the size here instead of taking the lock to update
        # `_live_bytes`.
        self._freed: SimpleQueue[int] = SimpleQueue()

    def compile(self, grammar: Grammar, call: str = "") -> Future[Constraint]:
        """Returns a future without blocking. An invalid grammar fails it with an `InvalidRequestError`.

        `call` identifies the API call, so that compilations are scheduled fairly between calls.
        """
        waiter: Waiter = Future()
        key = _cache_key(grammar)
        with self._lock:
            outcome = self._cache.get(key)
            if outcome is None:
                self._enqueue(key, call, waiter, grammar)
                return waiter
        _resolve(waiter, grammar, outcome)
        return waiter

    def index_vocabulary(self) -> None:
        """Indexes the vocabulary now, and not for the first grammar.

        An engine calls this at launch, because llguidance holds the GIL while it indexes, which stalls every stream.
        """
        with suppress(GrammarError):  # The first request with a grammar will get this error.
            self._load_vocabulary()

    def _enqueue(self, key: Grammar, call: str, waiter: Waiter, grammar: Grammar) -> None:
        """Makes `waiter` wait for the job that compiles `key`, which is the cache key of the request's `grammar`."""
        if key not in self._jobs and self._num_threads < THREADS:
            try:
                self._start_thread()
            except RuntimeError as error:  # Running out of threads must not stop the engine.
                if not self._num_threads:
                    waiter.set_exception(error)
                    return
        job = self._jobs.join(key, call)
        job.waiters[waiter] = grammar
        waiter.add_done_callback(partial(self._remove_if_cancelled, job))

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name="headrace-grammar", daemon=True).start()
        self._num_threads += 1

    def _remove_if_cancelled(self, job: CompileJob, waiter: Waiter) -> None:
        if not waiter.cancelled():
            return
        with self._lock:
            job.waiters.pop(waiter, None)
            if not job.waiters:
                self._jobs.close(job)

    def _work(self) -> None:
        while job := self._next_job():
            # A timeout depends on the machine's load, so it is a 503 and is not cached.
            too_slow = RequestError(f"The grammar did not compile within {COMPILE_SECONDS:g} s.", 503)
            deadline = threading.Timer(COMPILE_SECONDS, self._finish, (job, too_slow))
            try:
                deadline.start()
                outcome: _Outcome | Exception = run_cancellable(partial(self._compile, job.grammar), job.closed)
            except BaseException as error:  # Neither a cancellation nor a panic in Rust is an `Exception`.
                outcome = error if isinstance(error, Exception) else RuntimeError(str(error))
            deadline.cancel()
            self._finish(job, outcome)

    def _next_job(self) -> CompileJob | None:
        with self._lock:
            job = self._jobs.start_next()
            if job is None:
                self._num_threads -= 1
            return job

    def _finish(self, job: CompileJob, outcome: _Outcome | Exception) -> None:
        with self._lock:
            waiters = self._jobs.close(job)
            if not isinstance(outcome, Exception):
                self._cache.put(job.grammar, outcome, _size(job.grammar, outcome))
        for waiter, grammar in waiters.items():
            _resolve(waiter, grammar, outcome)

    def _compile(self, grammar: Grammar) -> _Outcome:
        try:
            check_grammar(grammar)
            vocabulary = self._load_vocabulary()
            reasoning_masks = vocabulary.marker_masks(grammar.thinking) if grammar.thinking else None
            if compiled := vocabulary.compile(grammar):
                self._track_memory(compiled)
            return _Compiled(compiled, reasoning_masks)
        except InvalidRequestError as error:
            return error.parts
        except GrammarError as error:
            return invalid_grammar(grammar.kind, error).parts

    def _track_memory(self, compiled: "CompiledGrammar") -> None:
        """Counts a grammar against `MAX_LIVE_BYTES` until it is freed.

        The cache's limit is not enough, because every queued request can keep a different large grammar alive.
        """
        with self._lock:
            while not self._freed.empty():
                self._live_bytes -= self._freed.get()
            if self._live_bytes + compiled.size > MAX_LIVE_BYTES:
                raise RequestError(
                    f"The grammars of unfinished requests hold their limit of {MAX_LIVE_BYTES} bytes.", 503
                )
            self._live_bytes += compiled.size
        weakref.finalize(compiled, self._freed.put, compiled.size)

    def _load_vocabulary(self) -> "GrammarVocabulary":
        from headrace.text.grammar.matcher import GrammarVocabulary  # An embedding server never needs llguidance.

        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = GrammarVocabulary(*self._vocabulary_args)
            return self._vocabulary


def _cache_key(grammar: Grammar) -> Grammar:
    """Returns the grammar without the reasoning settings that do not affect its compilation.

    Requests that differ only in their reasoning budget, or in whether the prompt has already begun the reasoning,
    therefore share one compilation.
    """
    thinking = grammar.thinking
    return replace(grammar, thinking=Thinking(thinking.start, thinking.end, begun=True)) if thinking else grammar


def _resolve(waiter: Waiter, grammar: Grammar, outcome: "_Outcome | Exception") -> None:
    if not waiter.set_running_or_notify_cancel():
        return
    if isinstance(outcome, tuple):
        waiter.set_exception(InvalidRequestError(outcome, grammar.kind))
    elif isinstance(outcome, Exception):
        waiter.set_exception(outcome)
    else:
        waiter.set_result(outcome.start(grammar.thinking))


def _size(grammar: Grammar, outcome: _Outcome) -> int:
    if isinstance(outcome, tuple):
        return len(grammar.text) + sum(map(len, outcome))
    return len(grammar.text) + (outcome.grammar.size if outcome.grammar else 0)
