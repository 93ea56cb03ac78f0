import queue
import signal
import subprocess
import sys
import threading

import pytest

from headrace.config.model_args import ModelArgs
from headrace.core.constraint import Grammar
from headrace.engine.launch import make_loop
from headrace.runner.load import load_model
from headrace.text.grammar import compiler, matcher
from headrace.text.grammar.compiler import THREADS, GrammarCompiler
from headrace.text.grammar.matcher import GrammarVocabulary
from headrace.text.tokenizer import load_tokenizer


class Rig:
    """A real compiler whose compilations are recorded, and wait at a gate."""

    def __init__(self, tokenizer):
        self.compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, [2])
        self.gate = threading.Event()
        self.gate.set()
        self.started = queue.Queue()
        self.compiled = []

    def compile(self, pattern, call=""):
        return self.compiler.compile(Grammar("regex", pattern), call)

    def finish(self, *patterns):
        for pattern in patterns:
            self.compile(pattern).exception()

    def join(self):
        for thread in threading.enumerate():
            if thread.name == "headrace-grammar":
                thread.join()


@pytest.fixture
def rig(sentencepiece, monkeypatch):
    rig, real = Rig(load_tokenizer(sentencepiece())), GrammarVocabulary.compile

    def gated(vocabulary, grammar):
        rig.compiled.append(grammar.text)
        rig.started.put(grammar.text)
        rig.gate.wait()
        if grammar.text == "panic":
            raise BaseException("a panic")
        return real(vocabulary, grammar)

    monkeypatch.setattr(GrammarVocabulary, "compile", gated)
    yield rig
    rig.gate.set()
    rig.join()  # idle threads exit


def test_one_compilation_serves_every_waiter_that_is_not_cancelled(rig):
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


def test_a_cache_hit_returns_a_finished_future(rig):
    rig.finish("a", "(")
    good, bad = rig.compile("a"), rig.compile("(")
    assert good.done() and bad.done() and bad.exception().status == 400
    assert rig.compiled == ["a", "("]


def test_the_cache_drops_the_least_recently_used(rig, monkeypatch):
    monkeypatch.setattr(rig.compiler._cache, "max_items", 2)
    rig.finish("a", "b", "a", "c", "a", "b")
    assert rig.compiled == ["a", "b", "c", "b"]


@pytest.fixture
def megabytes(monkeypatch):
    """Makes every compiled grammar count as one megabyte."""
    monkeypatch.setattr(matcher, "try_compiling", lambda *_: 1_000_000)


def test_the_cache_is_bounded_by_size(rig, monkeypatch, megabytes):
    monkeypatch.setattr(rig.compiler._cache, "max_size", 1_010_000)
    first, second, huge = "a", "b", "c" * 20_000
    rig.finish(first, second, huge, second, first)
    assert rig.compiled == [first, second, huge, first]


def test_grammars_that_requests_hold_have_a_budget_which_samples_share(rig, monkeypatch, megabytes):
    monkeypatch.setattr(compiler, "MAX_LIVE_BYTES", 2_500_000)
    monkeypatch.setattr(rig.compiler._cache, "max_items", 1)
    held = [rig.compile(pattern).result() for pattern in "a" * 4096 + "b"]
    assert rig.compile("c").exception().status == 503
    rig.join()
    held.clear()
    assert rig.compile("c").result().mask()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_grammar_is_sized_by_its_memory_and_not_by_its_text(grammars):
    levels = {f"l{n}": {"properties": {str(k): {"maxLength": n + k} for k in range(20)}} for n in range(20)}
    schema = {"properties": levels}
    small, large = (grammars.start("json_schema", each)._grammar.size for each in ({"enum": [1, 2]}, schema))
    assert small < 100_000 and large > 1_000_000


def test_calls_take_turns(rig):
    rig.gate.clear()
    many = [rig.compile(str(number), "many") for number in range(200)]
    for _ in range(THREADS):
        rig.started.get()
    alone, shared = rig.compile("a", "alone"), rig.compile("199", "other")
    rig.gate.set()
    assert alone.result().mask() and shared.result().mask() and many[-1].result().mask()
    assert max(map(rig.compiled.index, ["a", "199"])) < 2 * THREADS + 2
    for job in many:
        job.cancel()


def test_the_deadline_counts_only_a_grammars_own_compilation_and_is_not_cached(rig, monkeypatch):
    rig.gate.clear()
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0.01)
    stuck = [rig.compile(str(number)) for number in range(THREADS)]
    waiting = rig.compile("a")
    assert [job.exception().status for job in stuck] == [503] * THREADS and not waiting.done()
    monkeypatch.undo()
    rig.gate.set()
    assert waiting.result().mask() and rig.compile("0").result().mask()


def test_a_running_compilation_is_killed_when_its_client_leaves(rig, monkeypatch):
    children, popen = queue.Queue(), subprocess.Popen

    def endless(_, **options):
        children.put(child := popen([sys.executable, "-c", "import signal; signal.pause()"], **options))
        return child

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", endless)
        leaver, child = rig.compile("a"), children.get()
    assert leaver.cancel()
    assert rig.compile("a").result().mask()
    rig.join()
    assert child.returncode == -signal.SIGKILL


def test_a_panic_fails_its_waiters_alone_and_is_not_cached(rig):
    for _ in range(THREADS + 1):
        with pytest.raises(RuntimeError, match="a panic"):
            rig.compile("panic").result()
    assert rig.compile("a").result().mask()
    assert rig.compiled.count("panic") == THREADS + 1


def test_an_engine_indexes_its_vocabulary_before_it_serves(tiny_model, monkeypatch):
    indexed = []
    monkeypatch.setattr(matcher, "GrammarVocabulary", lambda _, size, __: indexed.append(size))
    args = ModelArgs(model_path=str(tiny_model))
    model = load_model(args)
    make_loop(args, model, lambda _: None)
    assert indexed == [model.info.model.vocab_size]
