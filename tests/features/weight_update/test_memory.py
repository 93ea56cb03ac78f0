import os
import sys
from pathlib import Path

import numpy as np
import pytest

from headrace.core.messages import ContinueReq, PauseReq
from headrace.core.weight_messages import (
    ReadWeightReq,
    ReleaseMemoryReq,
    ResumeMemoryReq,
    UpdateFromDiskReq,
    UpdateFromFileReq,
)
from tests.features.weight_update.rig import EMBEDDING, HEAD, KEY, NEW, OLD, Engine

ALL = ("kv_cache", "weights", "cuda_graph")


@pytest.mark.parametrize("tag", ALL)
def test_requests_wait_until_nothing_is_released(engine, old_logprobs, tag):
    engine.logprobs()
    engine.call(ReleaseMemoryReq, ALL)
    engine.call(ReleaseMemoryReq, (tag,))
    request = engine.submit()
    engine.call(ResumeMemoryReq, tuple(set(ALL) - {tag}))
    engine.call(ContinueReq)
    assert engine.snapshot.asleep and not engine.tokens(request)
    engine.call(ResumeMemoryReq, (tag,))
    answer = engine.finish(request)
    assert (answer.cached, answer.logprobs) == (0, old_logprobs)


def test_a_trainer_updates_between_resuming_the_weights_and_the_kv(engine, store, new_logprobs):
    engine.call(ReleaseMemoryReq, ALL)
    assert "the weights are released" in engine.refusal(UpdateFromFileReq, store.file(NEW))
    assert "the weights are released" in engine.refusal(ReadWeightReq, KEY, 1)
    engine.call(ResumeMemoryReq, ("weights",))
    engine.send_tensors(NEW)
    engine.call(ReleaseMemoryReq, ("weights",))
    engine.call(ResumeMemoryReq, ALL)
    assert engine.logprobs() == new_logprobs


def test_a_release_needs_every_request_retracted(engine, old_logprobs):
    request = engine.submit()
    engine.run_until(lambda: len(engine.tokens(request)) == 2)
    assert "requests are running" in engine.refusal(ReleaseMemoryReq, ALL)
    engine.call(PauseReq, "in_place")
    assert "requests are running" in engine.refusal(ReleaseMemoryReq, ALL)
    engine.call(PauseReq, "retract")
    engine.call(ReleaseMemoryReq, ALL)
    engine.call(ResumeMemoryReq, ALL)
    engine.call(ContinueReq)
    assert engine.finish(request).logprobs == old_logprobs


def test_resuming_what_is_not_released_disturbs_nobody(engine):
    engine.logprobs()
    engine.call(ResumeMemoryReq, ALL)
    assert engine.finish(engine.submit()).cached == 192


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_updates_leak_nothing_and_a_release_frees_the_model_and_its_draft(store):
    table, config = np.resize(OLD[EMBEDDING], (1 << 17, 32)), {"vocab_size": 1 << 17}  # 8 MiB
    path = store.checkpoint(OLD | {EMBEDDING: table, HEAD: table}, **config)
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": path}
    engine = Engine(store, model_path=path, **flags)
    before, sizes = engine.logprobs(), []
    for _ in range(12):
        engine.call(UpdateFromDiskReq, path)
        sizes.append(resident_mib())
    assert sizes[-1] < sizes[0] + 80  # each thread's heap keeps a little; a leak would be 176
    engine.call(ReleaseMemoryReq, ALL)
    assert resident_mib() < sizes[-1] - 28
    engine.call(ResumeMemoryReq, ALL)
    assert engine.logprobs() == before


def raise_(error):
    raise error


def test_a_release_that_fails_leaves_the_engine_serving(engine, old_logprobs, monkeypatch):
    monkeypatch.setattr(engine.model.backend.ops, "offload", lambda _: raise_(OSError("No space left on device")))
    assert "No space left on device" in engine.refusal(ReleaseMemoryReq, ALL)
    assert engine.logprobs() == old_logprobs


def test_a_resume_that_fails_can_be_called_again(engine, old_logprobs, monkeypatch):
    engine.call(ReleaseMemoryReq, ALL)
    with monkeypatch.context() as patch:
        patch.setattr(engine.model.backend, "compile", lambda *_: raise_(MemoryError()))
        assert "not enough free memory" in engine.refusal(ResumeMemoryReq, ALL)
    assert engine.snapshot.asleep
    engine.call(ResumeMemoryReq, ALL)
    assert engine.logprobs() == old_logprobs
