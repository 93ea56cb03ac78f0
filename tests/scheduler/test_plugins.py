"""Plugins that the scheduler knows nothing about, in otherwise unused lists. The rig checks every answer."""

from typing import get_args

import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq, ReachedLength
from headrace.engine.plugins import ORDER
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.output_tokens import append_output
from headrace.scheduler.plugin import DecodeStrategy, KvConnector, Lifecycle, Plugin, QueueGate, RequestObserver
from headrace.scheduler.request_list import move
from headrace.scheduler.scheduled_requests import schedule_decode
from tests.support.rig import Rig, tokens

PARKED, ADOPTED = ListKind.PD_PREALLOC, ListKind.RESTORING


class Chain(QueueGate, RequestObserver, Lifecycle):
    """Each request waits for the end of the one before it."""

    def __init__(self, scheduler):
        self._lists, self._ended = scheduler.lists, []

    def arrival_queue(self, req, queue):
        return self._lists[PARKED] if self._lists.find(req.serial - 1) else queue

    def on_finish(self, req, reason):
        self._ended.append(req.serial)

    def advance(self):
        while self._ended:
            if follower := self._lists[PARKED].get(self._ended.pop() + 1):
                move([follower], self._lists[PARKED], self._lists.waiting)


class OwnSteps(KvConnector, DecodeStrategy):
    """Plans and commits every step after the prompt."""

    def __init__(self, scheduler):
        self._scheduler, self._own = scheduler, scheduler.lists[ADOPTED]

    def take_prefilled(self, req, first_token):
        move([req], self._scheduler.lists.prefill_launched, self._own)
        self._extend(req, first_token.tokens, first_token.version)
        return True

    def extend_plan(self, plan, serials):
        assert self._scheduler.kv_cache.allocate_for_decode(list(self._own))
        plan.scheduled_reqs += map(schedule_decode, self._own)
        serials += [req.serial for req in self._own]

    def commit(self, plan, serials, result):
        for serial, sampled in zip(serials, result.tokens, strict=True):
            if req := self._own.get(serial):
                req.computed = req.scheduled
                self._extend(req, sampled, plan.weight_version)

    def _extend(self, req, sampled, version):
        if reason := append_output(req, sampled, version):
            self._scheduler.finish(req, reason)


def rig_with(*kinds, **config):
    rig = Rig(**config)
    versions = rig.scheduler.plugins.find(KvVersions)
    rig.scheduler.plugins.install(([versions] if versions else []) + [kind(rig.scheduler) for kind in kinds])
    return rig


@pytest.mark.parametrize("kinds", [(Chain, OwnSteps), (OwnSteps, Chain)])
def test_several_plugins_share_a_request(kinds):
    rig = rig_with(*kinds, prefill_spans=True)
    replies = [rig.submit(tokens(30, stem), 6) for stem in range(3)]
    rig.steps(8)
    assert [reply.was_in for reply in replies[1:]] == [ADOPTED, PARKED]
    rig.finish()
    assert rig.ended == replies and all(reply.finish_info.reason == ReachedLength(6) for reply in replies)


def test_a_plugins_requests_share_steps_with_prompts():
    rig = rig_with(OwnSteps, chunk=16)
    replies = [rig.submit(tokens(8), 9), rig.submit(tokens(56, 1), 2)]
    rig.finish()
    assert [len(plan.scheduled_reqs) for plan in rig.runner.plans] == [2, 2, 2, 2, 2, 1, 1, 1, 1]
    assert [len(reply.tokens) for reply in replies] == [9, 2]


@pytest.mark.parametrize("fault", ["abort", "failed step"])
def test_the_scheduler_ends_a_plugins_request_in_the_middle_of_its_step(fault):
    rig = rig_with(OwnSteps)
    reply = rig.submit(tokens(8), 9)
    rig.steps(3)

    def strike():
        if fault == "abort":
            rig.send(AbortReq("r0"))
        else:
            rig.runner.should_fail = lambda: True

    rig.runner.during_step = strike
    rig.finish()
    assert isinstance(reply.finish_info.reason, Aborted) and (reply.was_in, len(reply.tokens)) == (ADOPTED, 3)


def test_a_request_that_one_plugin_aborts_on_arrival_does_not_arrive_at_the_next():
    rig, seen = rig_with(), []

    class Refuser(RequestObserver):
        def on_arrival(self, req):
            seen.append(self)
            rig.scheduler.finish(req, Aborted("no", 400))

    first = Refuser()
    rig.scheduler.plugins.install([first, Refuser()])
    rig.submit(tokens(8))
    rig.finish()
    assert seen == [first]


@pytest.mark.parametrize("kind", ORDER)
def test_a_plugin_has_the_role_of_each_hook_that_it_defines(kind):
    """Without the role, the hook would never be called."""
    other_roles = [role for role in get_args(Plugin) if not issubclass(kind, role)]
    assert [hook for role in other_roles for hook in vars(role) if hook[0] != "_" and hasattr(kind, hook)] == []


def test_a_second_decode_strategy_is_refused():
    with pytest.raises(AssertionError, match="one decode strategy"):
        rig_with(OwnSteps, OwnSteps)
