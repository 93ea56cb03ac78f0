from pathlib import Path

import pytest

from headrace.core.messages import SetWeightVersionReq
from headrace.core.weight_messages import (
    BeginUpdateReq,
    EndUpdateReq,
    FailUpdateReq,
    UpdateFromDiskReq,
    UpdateFromFileReq,
)
from headrace.features.weight_update.transaction import UpdateTransaction
from tests.features.weight_update.rig import KEY, NEW, NORM, OLD, Engine
from tests.support.server import wait_until


@pytest.mark.parametrize("free_memory", [1 << 40, 0])
def test_nothing_changes_until_the_end(engine, store, old_logprobs, new_logprobs, monkeypatch, free_memory):
    monkeypatch.setattr("headrace.features.weight_update.pending.available_memory", lambda: free_memory)
    engine.call(BeginUpdateReq)
    engine.send_tensors({KEY: OLD[KEY]}, weight_version="new")
    for name in reversed(NEW):
        engine.call(UpdateFromFileReq, path := store.file({name: NEW[name]}))
        Path(path).write_bytes(b"")
    assert (engine.logprobs(), engine.snapshot.weight_version) == (old_logprobs, "old")
    engine.call(EndUpdateReq)
    assert (engine.logprobs(), engine.snapshot.weight_version) == (new_logprobs, "new")


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda engine: engine.refusal(UpdateFromFileReq, engine.store.file({KEY: NEW[NORM]})), f"{KEY} has shape"),
        (lambda engine: engine.call(FailUpdateReq, "The body was cut short"), "The body was cut short"),
        (lambda engine: engine.call(UpdateFromDiskReq, engine.store.checkpoint(OLD)), "from disk came in between"),
    ],
)
def test_a_failed_transaction_changes_nothing(engine, store, old_logprobs, new_logprobs, fail, cause):
    engine.call(BeginUpdateReq)
    engine.send_tensors(NEW)
    fail(engine)
    assert cause in engine.refusal(UpdateFromFileReq, store.file(NEW))
    assert cause in engine.refusal(EndUpdateReq, "new")
    assert (engine.logprobs(), engine.snapshot.weight_version) == (old_logprobs, "old")
    engine.send_tensors(NEW)
    assert engine.logprobs() == new_logprobs


def test_a_new_begin_discards_an_abandoned_transaction(engine, store):
    engine.call(BeginUpdateReq)
    engine.send_tensors(NEW, weight_version="lost")
    engine.call(BeginUpdateReq)
    engine.send_tensors({KEY: NEW[KEY]})
    engine.call(EndUpdateReq)
    assert (engine.logprobs(), engine.snapshot.weight_version) == (
        Engine(store, OLD | {KEY: NEW[KEY]}).logprobs(),
        "old",
    )
    assert engine.refusal(EndUpdateReq) == "no update has been begun"


def test_an_abandoned_transaction_drops_its_tensors_and_refuses_the_rest(engine, store, old_logprobs, monkeypatch):
    transactions = []
    monkeypatch.setattr(
        "headrace.features.weight_update.handler.UpdateTransaction",
        lambda *args: transactions.append(UpdateTransaction(*args)) or transactions[0],
    )
    engine.call(BeginUpdateReq)
    transactions[0]._timeout = 0.01
    engine.send_tensors(NEW)
    wait_until(lambda: not transactions[0].holds_tensors)
    assert "no call came for 0.01 seconds" in engine.refusal(UpdateFromFileReq, store.file(NEW))
    assert "no call came" in engine.refusal(EndUpdateReq)
    assert engine.logprobs() == old_logprobs


def test_a_transaction_around_an_update_from_disk_only_labels_it(engine, store, new_logprobs):
    engine.call(BeginUpdateReq)
    engine.call(UpdateFromDiskReq, store.checkpoint(NEW))
    assert engine.logprobs() == new_logprobs
    engine.call(EndUpdateReq, "new")
    assert engine.snapshot.weight_version == "new"


def test_calls_take_effect_in_the_order_of_their_arrival(engine, store, new_logprobs):
    files = [engine.start(UpdateFromFileReq, store.file(weights)) for weights in (OLD, NEW, OLD)]
    transaction = [
        engine.start(BeginUpdateReq),
        engine.start(UpdateFromFileReq, store.file(NEW)),
        engine.start(EndUpdateReq),
    ]
    assert all(engine.reply(call).success for call in files + transaction)
    assert engine.logprobs() == new_logprobs


def test_a_label_does_not_overtake_an_update(engine, store):
    update = engine.start(UpdateFromFileReq, store.file(NEW), "first")
    label = engine.start(SetWeightVersionReq, "second")
    assert engine.reply(label).success and update in engine.replies
    assert engine.snapshot.weight_version == "second"
