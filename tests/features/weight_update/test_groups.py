import socket
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

from headrace.core.messages import ContinueReq, PauseReq, ReachedLength
from headrace.core.weight_messages import (
    AnnouncedTensor,
    BeginUpdateReq,
    EndUpdateReq,
    JoinGroupReq,
    LeaveGroupReq,
    UpdateFromFileReq,
    UpdateFromGroupReq,
)
from headrace.engine.launch import make_loop
from headrace.engine.thread import ThreadEngine
from tests.features.weight_update.rig import KEY, NEW, NORM, OLD, Engine
from tests.support.server import wait_until
from tests.support.trainer import LOOPBACK, Trainer


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def silent_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def announced(weights):
    return [AnnouncedTensor(name, f"torch.{values.dtype.name}", values.shape) for name, values in weights.items()]


def join_group(engine, pool):
    trainer = Trainer()
    joined = pool.submit(trainer.join)
    engine.call(JoinGroupReq, trainer.name, "127.0.0.1", trainer.port, 1, 2)
    joined.result()
    return trainer


def test_a_trainer_broadcasts_weights_until_it_dies(engine, pool, old_logprobs, new_logprobs):
    """One long test, because each group costs an import of torch."""
    trainer = join_group(engine, pool)

    def push(weights, arrays=None, **fields):
        sent = pool.submit(trainer.broadcast, *(arrays or weights.values()))
        reply = engine.reply(engine.start(UpdateFromGroupReq, trainer.name, announced(weights), **fields))
        sent.result()
        return reply

    assert "the model has no tensor 'stray'" in push({"stray": NEW[KEY]} | NEW).message
    assert engine.logprobs() == old_logprobs

    assert push(NEW | {"model.position_ids": np.arange(3)}, weight_version="new").success
    assert (engine.logprobs(), engine.snapshot.weight_version) == (new_logprobs, "new")

    mixed = OLD | {NORM: OLD[NORM].astype(np.float32)}
    for mode in ("in_place", "retract"):
        request = engine.submit()
        engine.run_until(lambda: engine.tokens(request))  # noqa: B023
        engine.call(PauseReq, mode)
        bucket = np.concatenate([values.view(np.uint8).ravel() for values in mixed.values()])
        assert push(mixed, [bucket], flattened=True).success
        engine.call(ContinueReq)
        assert engine.finish(request).reason == ReachedLength(6)
    assert engine.logprobs() == old_logprobs

    engine.call(BeginUpdateReq)
    assert push({KEY: NEW[KEY]}).success
    assert "was shorter than the 128 bytes announced" in push({NORM: mixed[NORM]}, [NEW[NORM]]).message
    assert "was shorter" in engine.refusal(EndUpdateReq)
    assert "initialise it again" in engine.refusal(UpdateFromGroupReq, trainer.name, announced(NEW))
    engine.call(LeaveGroupReq, trainer.name)
    assert engine.logprobs() == old_logprobs


DYING_TRAINER = """
import os, numpy
from tests.support.trainer import Trainer
trainer = Trainer()
print(trainer.port, flush=True)
trainer.join()
trainer.broadcast(numpy.ones(32, numpy.float32))
os._exit(1)
"""


def test_a_trainer_that_dies_midway_changes_nothing(engine, old_logprobs):
    with subprocess.Popen([sys.executable, "-c", DYING_TRAINER], stdout=subprocess.PIPE) as trainer:
        port = int(trainer.stdout.readline())
        engine.call(JoinGroupReq, f"weights-{port}", "127.0.0.1", port, 1, 2)
        tensors = announced({NORM: np.ones(32, np.float32), KEY: NEW[KEY]})
        assert "the group is closed" in engine.refusal(UpdateFromGroupReq, f"weights-{port}", tensors, False, "new")
    assert (engine.logprobs(), engine.snapshot.weight_version) == (old_logprobs, "old")


def test_a_silent_trainer_times_out(store, monkeypatch, silent_port):
    monkeypatch.setattr("headrace.features.weight_update.handler.TIMEOUT_SECONDS", 0.05)
    assert "silent for 0.05 seconds" in Engine(store).refusal(JoinGroupReq, "g", "127.0.0.1", silent_port, 1, 2)


def test_a_rendezvous_blocks_nothing_and_can_be_called_off(engine, new_logprobs, silent_port):
    joining = engine.start(JoinGroupReq, "g", "127.0.0.1", silent_port, 1, 2)
    engine.send_tensors(NEW)
    assert engine.logprobs() == new_logprobs
    assert "is still being joined" in engine.refusal(UpdateFromGroupReq, "g", announced(NEW))
    engine.call(LeaveGroupReq, "g")
    assert "it was destroyed" in engine.reply(joining).message


def test_what_cannot_work_is_refused_at_once(engine, monkeypatch, silent_port):
    place = ("g", "127.0.0.1", silent_port)
    assert "backend 'nccl' does not run on this server's device" in engine.refusal(JoinGroupReq, *place, 1, 2, "nccl")
    assert "rank_offset" in engine.refusal(JoinGroupReq, *place, 0, 2)
    assert "rank_offset" in engine.refusal(JoinGroupReq, *place, 2, 2)
    assert "there is no group 'g'" in engine.refusal(UpdateFromGroupReq, "g", announced(NEW))
    assert "there is no group 'g'" in engine.refusal(LeaveGroupReq, "g")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[distributed]'" in engine.refusal(JoinGroupReq, *place, 1, 2)


def test_a_waiting_call_never_reads_from_the_next_trainers_group(engine, store, monkeypatch, silent_port):
    turn = threading.Event()
    monkeypatch.setattr("headrace.features.weight_update.handler.tensors_in_file", lambda _: turn.wait(60) and [])
    first = engine.start(JoinGroupReq, "g", "127.0.0.1", silent_port, 1, 2)
    engine.start(UpdateFromFileReq, store.file(NEW))
    stale = engine.start(UpdateFromGroupReq, "g", announced(NEW))
    engine.start(JoinGroupReq, "g", "127.0.0.1", silent_port, 1, 2)
    assert not engine.reply(first).success
    turn.set()
    assert "it was destroyed" in engine.reply(stale).message
    engine.call(LeaveGroupReq, "g")


def test_no_process_or_timer_outlives_the_engine(engine, monkeypatch, silent_port):
    children, popen, earlier = [], subprocess.Popen, set(threading.enumerate())
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kw: children.append(popen(*args, **kw)) or children[-1])
    running = ThreadEngine(None, partial(make_loop, engine.args, engine.model), engine.deliver)
    running.send(BeginUpdateReq(0))
    running.send(JoinGroupReq(1, "g", "127.0.0.1", silent_port, 1, 2))
    wait_until(lambda: children)
    running.close()
    assert children[0].poll() is not None and not engine.replies[1].success
    wait_until(lambda: set(threading.enumerate()) <= earlier)
