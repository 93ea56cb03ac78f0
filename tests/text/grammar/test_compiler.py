import queue
import threading

import pytest

from headrace.core.constraint import Grammar
from headrace.text.grammar.compiler import THREADS, GrammarCompiler
from headrace.text.grammar.matcher import Vocabulary
from headrace.text.tokenizer import load_tokenizer


class Rig:
    """A real compiler whose compilations are recorded, and wait at a gate."""

    def __init__(self, tokenizer):
        self.compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, [2])
        self.gate = threading.Event()
        self.gate.set()
        self.started = queue.Queue()
        self.compiled = []

    def compile(self, pattern):
        return self.compiler.compile(Grammar("regex", pattern))

    def finish(self, *patterns):
        for pattern in patterns:
            self.compile(pattern).exception()

    def join(self):
        for thread in threading.enumerate():
            if thread.name == "headrace-grammar":
                thread.join()


@pytest.fixture
def rig(sentencepiece, monkeypatch):
    rig, real = Rig(load_tokenizer(sentencepiece())), Vocabulary.compile

    def gated(vocabulary, grammar):
        rig.compiled.append(grammar.text)
        rig.started.put(grammar.text)
        rig.gate.wait()
        if grammar.text == "panic":
            raise BaseException("a panic")
        return real(vocabulary, grammar)

    monkeypatch.setattr(Vocabulary, "compile", gated)
    yield rig
    rig.gate.set()
    rig.join()  # threads leave when there is no work


def test_one_compilation_serves_all_who_stay(rig):
    rig.gate.clear()
    leaver = rig.compile("a")
    rig.started.get()
    first, second = rig.compile("a"), rig.compile("a")
    assert leaver.cancel() and not first.done()
    rig.gate.set()
    assert first.result() is not second.result()
    assert rig.compiled == ["a"]


def test_queued_work_that_nobody_awaits_is_dropped(rig):
    rig.gate.clear()
    for number in range(THREADS):
        rig.compile(str(number))
        rig.started.get()
    abandoned, leaver, stayer = rig.compile("x"), rig.compile("y"), rig.compile("y")
    assert abandoned.cancel() and leaver.cancel()
    rig.gate.set()
    assert stayer.result().mask()
    rig.join()
    assert rig.compiled[THREADS:] == ["y"]


def test_hits_are_finished_at_once(rig):
    rig.finish("a", "(")
    good, bad = rig.compile("a"), rig.compile("(")
    assert good.done() and bad.done() and bad.exception().status == 400
    assert rig.compiled == ["a", "("]


def test_the_cache_drops_the_least_recently_used(rig, monkeypatch):
    monkeypatch.setattr(rig.compiler._cache, "most_items", 2)
    rig.finish("a", "b", "a", "c", "a", "b")
    assert rig.compiled == ["a", "b", "c", "b"]


def test_the_cache_is_bounded_by_size(rig, monkeypatch):
    monkeypatch.setattr(rig.compiler._cache, "most_size", 1000)
    first, second, huge = "a" * 300, "b" * 300, "c" * 2000
    rig.finish(first, second, huge, second, first)
    assert rig.compiled == [first, second, huge, first]


def test_a_panic_fails_its_waiters_alone_and_is_not_remembered(rig):
    for _ in range(THREADS + 1):
        with pytest.raises(RuntimeError, match="a panic"):
            rig.compile("panic").result()
    assert rig.compile("a").result().mask()
    assert rig.compiled.count("panic") == THREADS + 1
