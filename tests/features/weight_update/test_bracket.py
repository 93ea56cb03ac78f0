from pathlib import Path

import pytest

from headrace.core.messages import RelabelReq
from headrace.core.weight_messages import (
    BeginUpdateReq,
    EndUpdateReq,
    SpoilUpdateReq,
    UpdateFromDiskReq,
    UpdateFromFileReq,
)
from headrace.features.weight_update.transaction import UpdateTransaction
from tests.features.weight_update.rig import KEY, NEW, NORM, OLD, Engine
from tests.support.server import wait_until


@pytest.mark.parametrize("free_memory", [1 << 40, 0])
def test_nothing_changes_until_the_end(engine, shelf, old_scores, new_scores, monkeypatch, free_memory):
    monkeypatch.setattr("headrace.features.weight_update.pending.available_memory", lambda: free_memory)
    engine.call(BeginUpdateReq)
    engine.send_tensors({KEY: OLD[KEY]}, weight_version="new")
    for name in reversed(NEW):
        engine.call(UpdateFromFileReq, path := shelf.file({name: NEW[name]}))
        Path(path).write_bytes(b"")
    assert (engine.scores(), engine.snapshot.weight_version) == (old_scores, "old")
    engine.call(EndUpdateReq)
    assert (engine.scores(), engine.snapshot.weight_version) == (new_scores, "new")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda engine: engine.refusal(UpdateFromFileReq, engine.shelf.file({KEY: NEW[NORM]})), f"{KEY} has shape"),
        (lambda engine: engine.call(SpoilUpdateReq, "The body was cut short"), "The body was cut short"),
        (lambda engine: engine.call(UpdateFromDiskReq, engine.shelf.checkpoint(OLD)), "from disk came in between"),
    ],
)
def test_a_spoiled_bracket_changes_nothing(engine, shelf, old_scores, new_scores, spoil, cause):
    engine.call(BeginUpdateReq)
    engine.send_tensors(NEW)
    spoil(engine)
    assert cause in engine.refusal(UpdateFromFileReq, shelf.file(NEW))
    assert cause in engine.refusal(EndUpdateReq, "new")
    assert (engine.scores(), engine.snapshot.weight_version) == (old_scores, "old")
    engine.send_tensors(NEW)
    assert engine.scores() == new_scores


def test_a_new_begin_discards_an_abandoned_bracket(engine, shelf):
    engine.call(BeginUpdateReq)
    engine.send_tensors(NEW, weight_version="lost")
    engine.call(BeginUpdateReq)
    engine.send_tensors({KEY: NEW[KEY]})
    engine.call(EndUpdateReq)
    assert (engine.scores(), engine.snapshot.weight_version) == (Engine(shelf, OLD | {KEY: NEW[KEY]}).scores(), "old")
    assert engine.refusal(EndUpdateReq) == "no update has been begun"


def test_an_abandoned_bracket_drops_its_tensors_and_refuses_the_rest(engine, shelf, old_scores, monkeypatch):
    brackets = []
    monkeypatch.setattr(
        "headrace.features.weight_update.handler.Bracket",
        lambda *args: brackets.append(UpdateTransaction(*args)) or brackets[0],
    )
    engine.call(BeginUpdateReq)
    brackets[0]._patience = 0.01
    engine.send_tensors(NEW)
    wait_until(lambda: not brackets[0].holds_tensors)
    assert "no call came for 0.01 seconds" in engine.refusal(UpdateFromFileReq, shelf.file(NEW))
    assert "no call came" in engine.refusal(EndUpdateReq)
    assert engine.scores() == old_scores


def test_a_bracket_around_an_update_from_disk_only_labels_it(engine, shelf, new_scores):
    engine.call(BeginUpdateReq)
    engine.call(UpdateFromDiskReq, shelf.checkpoint(NEW))
    assert engine.scores() == new_scores
    engine.call(EndUpdateReq, "new")
    assert engine.snapshot.weight_version == "new"


def test_calls_take_effect_in_the_order_of_their_arrival(engine, shelf, new_scores):
    files = [engine.start(UpdateFromFileReq, shelf.file(weights)) for weights in (OLD, NEW, OLD)]
    bracket = [
        engine.start(BeginUpdateReq),
        engine.start(UpdateFromFileReq, shelf.file(NEW)),
        engine.start(EndUpdateReq),
    ]
    assert all(engine.reply(call).success for call in files + bracket)
    assert engine.scores() == new_scores


def test_a_label_does_not_overtake_an_update(engine, shelf):
    update = engine.start(UpdateFromFileReq, shelf.file(NEW), "first")
    label = engine.start(RelabelReq, "second")
    assert engine.reply(label).success and update in engine.replies
    assert engine.snapshot.weight_version == "second"
