"""Compiles grammars in the background, and remembers the results."""

import threading
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Final, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.constraint import Constraint, Grammar, Thinking
from headrace.core.errors import InvalidRequestError
from headrace.core.lru import Lru
from headrace.text.grammar.limits import GrammarError, check_grammar, refusal
from headrace.text.grammar.thinking import MarkerMasks, SleepingConstraint
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.text.grammar.matcher import CompiledGrammar, Vocabulary

MAX_CACHED: Final = 256
MAX_CACHED_CHARS: Final = 4_000_000  # of the grammars and their translations, which memory roughly follows
THREADS: Final = 2  # so that one slow grammar holds up no other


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
_Waiters = dict[Future[Constraint], Grammar]  # each with the grammar as it asked for it


class GrammarCompiler:
    """Safe from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._model = tokenizer, vocab_size, eos_token_ids
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._lock = threading.Lock()
        self._cache: Lru[Grammar, _Outcome] = Lru(MAX_CACHED_CHARS, MAX_CACHED)
        self._queued: dict[Grammar, _Waiters] = {}
        self._compiling: dict[Grammar, _Waiters] = {}
        self._threads = 0

    def compile(self, grammar: Grammar) -> Future[Constraint]:
        """Returns at once. A bad grammar fails the future with an `InvalidRequestError`."""
        waiter: Future[Constraint] = Future()
        shared = _shared(grammar)
        waiter.add_done_callback(partial(self._forget, shared))
        with self._lock:
            outcome = self._cache.get(shared)
            if outcome is None:
                self._enqueue(shared, waiter, grammar)
                return waiter
        _answer(waiter, grammar, outcome)
        return waiter

    def _enqueue(self, grammar: Grammar, waiter: Future[Constraint], asked: Grammar) -> None:
        jobs = self._compiling if grammar in self._compiling else self._queued
        if grammar not in jobs and self._threads < THREADS:
            try:
                self._start_thread()
            except RuntimeError as error:  # the system has no thread to give, which must not stop the engine
                if not self._threads:
                    waiter.set_exception(error)
                    return
        jobs.setdefault(grammar, {})[waiter] = asked

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name="headrace-grammar", daemon=True).start()
        self._threads += 1

    def _forget(self, grammar: Grammar, waiter: Future[Constraint]) -> None:
        if not waiter.cancelled():
            return
        with self._lock:
            for jobs in (self._queued, self._compiling):
                jobs.get(grammar, {}).pop(waiter, None)
            if not self._queued.get(grammar):
                self._queued.pop(grammar, None)

    def _work(self) -> None:
        while grammar := self._take():
            try:
                outcome: _Outcome | Exception = self._compile(grammar)
            except BaseException as error:  # a panic in Rust is no `Exception`
                outcome = error if isinstance(error, Exception) else RuntimeError(str(error))
            with self._lock:
                waiters = self._compiling.pop(grammar)
                if not isinstance(outcome, Exception):
                    self._cache.put(grammar, outcome, _size(grammar, outcome))
            for waiter, asked in waiters.items():
                _answer(waiter, asked, outcome)

    def _take(self) -> Grammar | None:
        with self._lock:
            grammar = next(iter(self._queued), None)
            if grammar is None:
                self._threads -= 1
            else:
                self._compiling[grammar] = self._queued.pop(grammar)
            return grammar

    def _compile(self, grammar: Grammar) -> _Outcome:
        try:
            check_grammar(grammar)
            vocabulary = self._load_vocabulary()
            masks = vocabulary.marker_masks(grammar.thinking) if grammar.thinking else None
            return _Compiled(vocabulary.compile(grammar), masks)
        except InvalidRequestError as error:
            return error.message
        except GrammarError as error:
            return refusal(grammar.kind, error).message

    def _load_vocabulary(self) -> "Vocabulary":
        """A server that never sees a grammar spends neither time nor memory on llguidance."""
        from headrace.text.grammar.matcher import Vocabulary

        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(*self._model)
            return self._vocabulary


def _shared(grammar: Grammar) -> Grammar:
    """Requests that differ only in their budget, or in whether their thought has begun, share one compilation."""
    thinking = grammar.thinking
    return replace(grammar, thinking=Thinking(thinking.start, thinking.end, begun=True)) if thinking else grammar


def _answer(waiter: Future[Constraint], grammar: Grammar, outcome: "_Outcome | Exception") -> None:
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
