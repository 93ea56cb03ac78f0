"""The staging list and both pools, over the simulator's model. The rig's checker judges every answer and every page."""

import threading

import pytest

from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import AbortReq, ContinueReq, FlushReq, PauseReq
from headrace.features.hisparse.offload import Offload
from tests.sim.hisparse import FakePool
from tests.support.rig import Rig, tokens

STAGING = ListKind.HISPARSE_STAGING


def staged(new=6, **config):
    rig = Rig(**{"device_pool": 128, "chunk": 128} | config)
    reply = rig.submit(tokens(100), new)
    rig.steps(2)
    assert reply.was_in is STAGING and len(rig.offloads.jobs) == 1
    return rig, reply


def used(rig):
    return rig.snapshot.pool.used, rig.snapshot.pools[1].used


def test_a_request_waits_for_its_copy_with_its_first_token_sent_and_then_keeps_only_its_buffer():
    rig, reply = staged()
    assert not rig.step()
    assert (len(reply.tokens), used(rig), rig.snapshot.requests(Load.DEFERRED)) == (1, (112, 112), 1)
    assert rig.snapshot.kv_usage == 112 / 128
    rig.offloads.finish_job()
    assert (reply.was_in, used(rig)) == (ListKind.DECODING, (112, 16))
    rig.finish()
    assert (len(reply.tokens), rig.snapshot.totals.hisparse_misses) == (6, 5)


def test_others_decode_during_a_copy_and_the_next_prompt_takes_the_pages_that_it_frees():
    rig, first = staged(new=20, device_pool=144)
    rig.offloads.finish_job()
    second, third = rig.submit(tokens(100, 1)), rig.submit(tokens(100, 2))
    rig.steps(5)
    assert (len(first.tokens), second.was_in, third.was_in) == (6, STAGING, ListKind.WAITING)
    rig.offloads.finish_job()
    rig.step()
    assert third.was_in is STAGING
    rig.finish()


@pytest.mark.parametrize("new", [0, 1])
def test_an_answer_that_ends_with_its_prompt_is_not_copied(new):
    rig = Rig(device_pool=128, chunk=128)
    reply = rig.submit(tokens(100), new)
    rig.steps(2)
    assert reply.finish_info and not rig.offloads.jobs
    rig.finish()


@pytest.mark.parametrize("message", [AbortReq("r0"), PauseReq(0, "abort")], ids=["abort", "pause"])
def test_an_abort_frees_both_pools_and_the_late_copy_harms_nobody(message):
    rig, reply = staged()
    rig.send(message)
    assert (reply.finish_info is not None, len(reply.tokens), used(rig)) == (True, 1, (0, 0))
    rig.send(ContinueReq(1))
    rig.submit(tokens(100, 1))
    rig.steps(2)
    rig.offloads.finish_job(1)
    rig.submit(tokens(90, 2))
    rig.step()
    rig.finish()


def test_a_retract_pause_frees_both_pools_and_the_answer_goes_on():
    rig, reply = staged()
    rig.send(PauseReq(0, "retract"))
    rig.send(FlushReq(1))
    assert (reply.was_in, used(rig), rig.control_replies[-1].success) == (ListKind.WAITING, (0, 0), True)
    rig.send(ContinueReq(2))
    rig.finish()
    assert (len(reply.tokens), reply.last.num_retractions) == (6, 1)


def test_a_pause_in_place_lets_the_copy_end_and_no_flush_through():
    rig, reply = staged()
    rig.send(PauseReq(0, "in_place"))
    rig.send(FlushReq(1))
    rig.run()
    assert (reply.was_in, len(reply.tokens), rig.control_replies[-1].success) == (ListKind.DECODING, 1, False)
    rig.send(ContinueReq(2))
    rig.finish()


def test_a_better_request_preempts_one_that_is_staging():
    rig, reply = staged(preemption_threshold=0)
    better = rig.submit(tokens(100, 1), priority=1)
    rig.step()
    assert (reply.was_in, better.was_in) == (ListKind.WAITING, STAGING)
    rig.finish()


def test_a_full_host_pool_retracts_one_that_is_staging():
    rig = Rig(pool=128, device_pool=128)
    rig.submit(tokens(10), 100)
    rig.steps(2)
    rig.offloads.finish_job()
    reply = rig.submit(tokens(64, 1))
    rig.steps(2)
    assert reply.was_in is STAGING
    rig.steps(60)
    assert (reply.was_in, used(rig)) == (ListKind.WAITING, (80, 16))
    rig.finish()


def test_the_running_timeout_reaches_a_copy_that_never_ends():
    rig, reply = staged(running_timeout=5.0)
    rig.now = 6.0
    rig.step()
    assert (reply.finish_info.reason.status, used(rig)) == (503, (0, 0))
    rig.finish()


def test_a_copy_that_fails_ends_its_request_alone(monkeypatch):
    rig, reply = staged(device_pool=256)
    other = rig.submit(tokens(40, 1))
    with monkeypatch.context() as patch:
        patch.setattr(FakePool, "read", lambda *_: [][0])
        rig.offloads.finish_job()
    rig.finish()
    assert "host pool failed: IndexError" in reply.finish_info.reason.message
    assert (reply.finish_info.reason.status, len(other.tokens)) == (500, 4)


def test_nothing_is_cached_or_pinned():
    rig = Rig(device_pool=128)
    for _ in range(2):
        reply = rig.submit(tokens(100), pin="session")
        rig.run()
        assert (reply.last.cached_tokens, rig.snapshot.pool.free) == (0, 1024)


def test_a_revocation_waits_for_the_batch_under_way_and_no_other_follows():
    reading, go_on, written = threading.Event(), threading.Event(), []
    pages = [[0] * 16 for _ in range(6)]
    pools = FakePool(pages, written.extend), FakePool(pages, lambda _: (reading.set(), go_on.wait()))
    offload = Offload(range(6), range(6), 96)
    copier = threading.Thread(target=offload.run, args=(lambda: pools, lambda: None))
    copier.start()
    reading.wait()
    threading.Timer(0.05, go_on.set).start()
    offload.revoke()
    by_then = list(written)
    copier.join()
    assert by_then == written and written[:2] == [0, 1]
