"""One large call takes turns with the others. The rig checks that nobody's answer changes."""

import pytest
from msgspec import structs

from headrace.core.constraint import Grammar
from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq
from headrace.core.sampling import Sampler
from headrace.scheduler.fairness import TURN_REQUESTS, TURN_SAMPLES
from tests.sim.model import FakeConstraint
from tests.support.rig import Rig, generate_req, tokens


def call(rig, name, first_serial, prompts, n=1, new=1, **fields):
    specs = []
    for prompt in range(prompts):
        ids = tokens(3, stem=first_serial + prompt)
        for sample_index in range(n):
            spec = generate_req(first_serial + len(specs), ids, new, parents=(name,), **fields)
            specs.append(structs.replace(spec, sampler=Sampler(seed=prompt, sample_index=sample_index)))
    for start in range(0, len(specs), 50):
        rig.submit_specs(specs[start : start + 50])


def order(rig):
    rig.finish()
    return [reply.spec.serial for reply in rig.ended]


def held(rig, name):
    return sum(req.params.parents == (name,) for req in rig.scheduler.lists.holders())


def test_a_newcomer_waits_for_one_turn_of_a_large_batch():
    rig = Rig(batch_slots=1)
    call(rig, "large", 0, prompts=100)
    rig.steps(3)
    call(rig, "small", 1000, prompts=1)
    assert order(rig).index(1000) == TURN_REQUESTS


def test_a_turn_keeps_the_samples_of_a_prompt_together():
    rig = Rig(batch_slots=1)
    call(rig, "groups", 0, prompts=3, n=12)
    call(rig, "many", 100, prompts=1, n=200)
    call(rig, "small", 1000, prompts=1)
    assert order(rig)[: 12 + TURN_SAMPLES + 13] == [*range(12), *range(100, 100 + TURN_SAMPLES), 1000, *range(12, 24)]


def test_small_calls_keep_their_order_of_arrival():
    rig = Rig(batch_slots=1)
    for index in range(10):
        call(rig, f"call{index}", 10 * index, prompts=1 + index % 2, n=4)
        rig.steps(3)
    assert order(rig) == sorted(order(rig))


def test_a_stream_of_newcomers_does_not_starve_a_large_call():
    rig = Rig(batch_slots=1)
    call(rig, "large", 0, prompts=40)
    for serial in range(1000, 1200):
        call(rig, f"small{serial}", serial, prompts=1)
        rig.steps(2)
    assert order(rig).index(39) < 100


def test_a_call_that_fills_the_batch_gives_a_batch_slot_to_a_newcomer_and_gets_it_back():
    rig = Rig(pool=4096, batch_slots=16)
    call(rig, "large", 0, prompts=1, n=40, new=60)
    rig.steps(4)
    assert held(rig, "large") == 16
    call(rig, "small", 1000, prompts=1, new=2)
    rig.steps(4)
    assert [reply.spec.serial for reply in rig.ended] == [1000]
    assert (held(rig, "large"), rig.snapshot.totals.retractions) == (16, 1)
    rig.finish()


def test_two_large_calls_settle_on_equal_shares():
    rig = Rig(pool=8192, batch_slots=32)
    call(rig, "first", 0, prompts=1, n=50, new=80)
    rig.steps(4)
    call(rig, "second", 100, prompts=1, n=50, new=80)
    rig.steps(60)
    assert (held(rig, "first"), held(rig, "second"), rig.snapshot.totals.retractions) == (16, 16, 16)
    rig.finish()


@pytest.mark.parametrize("large_calls", [2, 5])
def test_several_large_calls_give_a_batch_slot_to_a_small_one(large_calls):
    rig = Rig(pool=8192, batch_slots=32, chunk=128)
    for index in range(large_calls):
        call(rig, f"large{index}", 100 * index, prompts=1, n=TURN_SAMPLES + 1, new=20)
        rig.steps(2)
    before = rig.snapshot.totals.retractions
    call(rig, "small", 1000, prompts=1)
    rig.steps(2)
    assert [reply.spec.serial for reply in rig.ended] == [1000]
    assert rig.snapshot.totals.retractions == before + 1
    rig.send(AbortReq(abort_all=True))
    rig.finish()


def test_calls_of_a_middling_size_do_not_take_batch_slots_from_each_other():
    rig = Rig(pool=8192, batch_slots=32, chunk=128)
    for index in range(5):
        call(rig, f"group{index}", 100 * index, prompts=1, n=16, new=5)
    rig.finish()
    assert rig.snapshot.totals.retractions == 0


def test_a_call_of_higher_priority_keeps_the_batch():
    rig = Rig(pool=4096, batch_slots=16)
    call(rig, "large", 0, prompts=1, n=40, new=10, priority=1)
    rig.steps(4)
    call(rig, "small", 1000, prompts=1, new=20)
    assert order(rig)[-1] == 1000
    assert rig.snapshot.totals.retractions == 0


def test_waiting_samples_share_their_prompt():
    rig = Rig(batch_slots=2)
    call(rig, "large", 0, prompts=1, n=20, new=5)
    rig.steps(3)
    assert {tuple(req.tokens) for req in rig.scheduler.lists.waiting} == {tuple(tokens(3))}
    assert len({id(req.tokens) for req in rig.scheduler.lists.waiting}) == 1
    rig.finish()


def test_an_abort_can_end_a_call_a_slice_at_a_time():
    rig = Rig(batch_slots=2)
    call(rig, "large", 0, prompts=1, n=20, new=5)
    rig.send(AbortReq("large", limit=8))
    assert rig.snapshot.lists[ListKind.WAITING].requests == 12
    rig.finish()


def test_a_call_that_is_alone_in_the_queue_is_not_searched_for_others(monkeypatch):
    monkeypatch.setattr("headrace.scheduler.fairness.BatchShares.overtaker_of", None)
    rig = Rig(batch_slots=16)
    call(rig, "large", 0, prompts=50)
    assert len(order(rig)) == 50


def test_a_compiled_grammar_reaches_a_large_call_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr("headrace.engine.grammar_jobs.MAX_RESULTS_PER_STEP", 8)
    rig = Rig(batch_slots=2)
    call(rig, "large", 0, prompts=1, n=20, grammar=Grammar("regex", "3"))
    for job in rig.compiles:
        job.set_result(FakeConstraint("3"))
    rig.step()
    assert rig.snapshot.lists[ListKind.GRAMMAR].requests == 12
    assert len(order(rig)) == 20


def test_an_admission_asks_about_each_waiting_call_once():
    rig = Rig(batch_slots=1)
    call(rig, "large", 0, prompts=300)
    call(rig, "other", 1000, prompts=300)
    asked = []
    assert rig.scheduler.lists.waiting.first_of_call(asked.append, lookahead=1024) is None
    assert asked == ["large", "other"]
