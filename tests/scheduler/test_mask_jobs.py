"""An event holds masks back, to stand in for a slow grammar. The rig checks every answer against an unbatched run."""

import threading

import pytest

from headrace.core.constraint import Grammar
from headrace.core.messages import AbortReq, ReachedLength
from headrace.features.speculative import mask_budget
from headrace.scheduler import mask_jobs
from tests.sim.model import GRAMMAR_GAVE_UP, FakeConstraint
from tests.support.rig import Rig, tokens


class HeldConstraint(FakeConstraint):
    def __init__(self, text, released):
        super().__init__(text)
        self._released = released

    def mask(self):
        if self._taken and not self._released.is_set():
            assert threading.current_thread() is not threading.main_thread(), "the step thread would stall"
            self._released.wait()
        return super().mask()


class CheckedConstraint(FakeConstraint):
    """Its last token finishes a value, whose check lasts until `released` is set."""

    def __init__(self, text, released):
        super().__init__(text)
        self._released = released
        self._is_checked = False

    def needs_check(self):
        return self._taken == self._length and not self._is_checked

    def mask(self):
        if self.needs_check():
            assert threading.current_thread() is not threading.main_thread(), "the step thread would stall"
            self._released.wait()
            self._is_checked = True
        return super().mask()


class MaskRig(Rig):
    def __init__(self, **config):
        super().__init__(**config)
        self.released, self._woken = threading.Event(), threading.Event()
        self.jobs = mask_jobs.MaskJobs(self.scheduler, self._woken.set)
        self.add_plugins(self.jobs)
        self.jobs.start(self.runner, self._woken.set)

    def submit_grammar(self, text, samples=1, held=False):
        call = f"call{len(self.compiles)}"
        replies = self.submit_call(samples, tokens(5), 20, grammar=Grammar("regex", text), parents=(call,))
        for job in self.compiles[-samples:]:
            job.set_result(HeldConstraint(text, self.released) if held else FakeConstraint(text))
        return replies

    def run_until_ended(self, *replies):
        while not all(reply.finish_info for reply in replies):
            self._woken.clear()
            if not self.step() and not all(reply.finish_info for reply in replies):
                assert self._woken.wait(60), "nothing woke the loop"


@pytest.fixture(params=[{}, {"in_flight": 2}, {"max_draft_tokens": 3}], ids=["plain", "overlapped", "speculating"])
def rig(request):
    rig = MaskRig(**request.param)
    yield rig
    rig.released.set()
    rig.jobs.close()


def test_other_calls_finish_while_one_waits_for_its_masks(rig):
    held = rig.submit_grammar("9", samples=4, held=True)
    rig.run_until_ended(rig.submit(tokens(7, 1), 12), *rig.submit_grammar("9"))
    assert [len(reply.tokens) for reply in held] == [1] * 4
    rig.released.set()
    rig.run_until_ended(*held)
    assert [len(reply.tokens) for reply in held] == [10] * 4
    rig.finish()


def test_a_retracted_request_resumes_with_its_new_mask(rig):
    (held,) = rig.submit_grammar("9", held=True)
    rig.run()
    rig.scheduler.retract_all()
    rig.run()
    assert len(held.tokens) == 1
    rig.released.set()
    rig.run_until_ended(held)
    assert len(held.tokens) == 10
    rig.finish()


def test_a_request_can_be_aborted_while_it_waits(rig):
    aborted, kept = rig.submit_grammar("1!", held=True)[0], rig.submit_grammar("3", held=True)[0]
    rig.run()
    rig.send(AbortReq(aborted.spec.rid))
    assert aborted.finish_info
    rig.released.set()
    rig.run_until_ended(kept)
    rig.finish()


def test_a_mask_that_fails_ends_only_its_request(rig):
    (failing,), (other,) = rig.submit_grammar("3!"), rig.submit_grammar("5")
    rig.run_until_ended(failing, other)
    assert failing.finish_info.reason.message == GRAMMAR_GAVE_UP and len(other.tokens) == 6
    rig.finish()


def test_slow_masks_give_the_same_answers(rig, monkeypatch):
    monkeypatch.setattr(mask_jobs, "SLOW_SECONDS", -1)
    replies = rig.submit_grammar("9", samples=3)
    rig.run_until_ended(*replies)
    assert [len(reply.tokens) for reply in replies] == [10] * 3
    rig.finish()


def test_drafts_stop_when_the_steps_budget_is_spent():
    ration = mask_budget.MaskBudget()
    constraint = mask_budget.BudgetedConstraint(FakeConstraint("3"), ration)
    assert not constraint.advance(1)
    ration.seconds = 0
    with pytest.raises(mask_budget.MaskBudgetError):
        constraint.advance(2)


def test_a_mask_that_fails_ends_the_rest_of_its_chain_before_the_loop_sleeps(rig):
    rig.park_chains()
    failing = rig.submit_link(0, tokens(5), 20, grammar=Grammar("regex", "1!"))
    parked = rig.submit_link(1, tokens(5, 1))
    rig.compiles[-1].set_result(FakeConstraint("1!"))
    rig.run_until_ended(failing)
    assert parked.finish_info.reason.message == GRAMMAR_GAVE_UP


def test_no_mask_is_computed_after_the_last_token(rig):
    reply = rig.submit(tokens(5), 3, grammar=Grammar("regex", "3!"))
    rig.compiles[-1].set_result(FakeConstraint("3!"))
    rig.run_until_ended(reply)
    assert reply.finish_info.reason == ReachedLength(3)
    rig.finish()


def test_slow_checks_delay_no_other_mask(rig):
    checked = []
    for call in range(4):  # There are more of these calls than threads.
        checked.append(rig.submit(tokens(5), 20, grammar=Grammar("regex", "4"), parents=(f"checked{call}",)))
        rig.compiles[-1].set_result(CheckedConstraint("4", rig.released))
    rig.run_until_ended(*rig.submit_grammar("15"))
    assert not any(reply.finish_info for reply in checked)
    rig.released.set()
    rig.run_until_ended(*checked)
    rig.finish()


def test_a_draft_ends_before_a_token_that_needs_a_check():
    constraint = mask_budget.BudgetedConstraint(CheckedConstraint("1", threading.Event()), mask_budget.MaskBudget())
    constraint.advance(1)
    with pytest.raises(mask_budget.MaskBudgetError):
        constraint.mask()


@pytest.mark.parametrize("retracted", [False, True])
def test_the_last_token_waits_for_its_check(rig, retracted):
    reply = rig.submit(tokens(5), 1, grammar=Grammar("regex", "1"))
    rig.compiles[-1].set_result(CheckedConstraint("1", rig.released))
    rig.run()
    if retracted:
        rig.scheduler.retract_all()
        rig.run()
    assert not reply.tokens and not reply.finish_info
    rig.released.set()
    rig.run_until_ended(reply)
    assert reply.finish_info.reason == ReachedLength(1)
    rig.finish()
