from itertools import takewhile
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from headrace.core.list_kind import ListKind
from headrace.core.step import StepPlan
from headrace.features.diffusion.block_state import BlockState
from headrace.features.disaggregation.claims import Claims
from headrace.features.disaggregation.notices import Notices
from headrace.features.disaggregation.prefill import PrefillConnector
from headrace.features.documents.parking import Parking
from headrace.features.hicache.file_format import scope_of
from headrace.features.hisparse.offload import Offload
from headrace.features.speculative.draft import Draft
from headrace.kv_cache.full_attention import FullAttentionManager
from headrace.kv_cache.host_offload import HostOffloadManager
from headrace.kv_cache.manager import KvCacheManager
from headrace.kv_cache.recurrent_state import RecurrentStateManager
from headrace.kv_cache.sliding_window import SlidingWindowManager
from headrace.runner.recurrent_inputs import recurrent_inputs
from headrace.scheduler import admission
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.scheduler import Scheduler
from tests.sim.recurrent import has_recurrent_state
from tests.sim.simulate import REQUESTS_PER_SEED, run_seed, simulate

# Printed by `python -m tests.sim.simulate --cover 500`. Print them again when the coverage test turns slow.
COVERING_SEEDS = [39, 43, 45, 60, 65, 69, 84, 93, 131, 157, 219, 311, 321, 333, 345, 386, 393, 425, 464]


def test_no_request_is_lost_and_every_event_meets_every_list():
    """A change to the simulator or scheduler changes the runs. Other seeds then fill in, which takes longer."""
    _, coverage = simulate(32 * REQUESTS_PER_SEED)  # every kind of world, with and without faults
    seeds = [seed for seed in dict.fromkeys([*COVERING_SEEDS, *range(1000)]) if seed >= 32]
    for seed in takewhile(lambda _: coverage.missing(), seeds):
        coverage.update(run_seed(seed)[1])
    assert coverage.missing() == []


@pytest.mark.parametrize("first_seed", [2, 15], ids=["one worker", "a fleet"])
def test_large_calls_give_up_batch_slots_in_some_runs(monkeypatch, first_seed):
    spared, spare_requests = [], admission.spare_requests
    monkeypatch.setattr(admission, "spare_requests", lambda *args: spared.extend(got := spare_requests(*args)) or got)
    for seed in takewhile(lambda _: not spared, range(first_seed, 2000, 16)):
        run_seed(seed)
    assert spared


def test_a_retraction_in_an_empty_plan_does_not_put_the_engine_to_sleep():
    # HiCache retracts a pulled request after the claims were arranged, and an optimistic one holds the pages it needs.
    assert run_seed(9335)[0] >= 100


def test_no_request_is_lost_with_recurrent_state():
    for seed in [*filter(has_recurrent_state, range(140)), 1081]:  # The last retracts a received state twice.
        run_seed(seed)


def leak_a_page(monkeypatch):
    cache_finished = FullAttentionManager.cache_finished

    def forget_one(manager, pages, *rest):
        if len(pages.pages) > rest[-1] + 1:
            pages.pages.pop()
        return cache_finished(manager, pages, *rest)

    monkeypatch.setattr(FullAttentionManager, "cache_finished", forget_one)


def skip_a_list_on_abort(monkeypatch):
    def abort(scheduler, abort_req):
        for kind, requests in scheduler.request_lists().items():
            if kind is not ListKind.PREFILL_LAUNCHED:
                requests.abort(abort_req)

    monkeypatch.setattr(Scheduler, "abort", abort)


def abort_a_large_call_in_one_go(monkeypatch):
    abort = Scheduler.abort
    monkeypatch.setattr(
        Scheduler, "abort", lambda scheduler, abort_req: abort(scheduler, replace(abort_req, limit=None))
    )


def free_under_a_launched_step(monkeypatch):
    release = KvCacheManager.release

    def release_at_once(memory, req, pin=None):
        req.scheduled = req.computed
        release(memory, req, pin)

    monkeypatch.setattr(KvCacheManager, "release", release_at_once)


def keep_the_kv_of_a_failed_step(monkeypatch):
    fail = Scheduler.fail

    def fail_but_keep_the_cache(scheduler, reason):
        with patch.object(scheduler.kv_cache, "invalidate"):
            fail(scheduler, reason)

    monkeypatch.setattr(Scheduler, "fail", fail_but_keep_the_cache)


def keep_the_kv_of_older_weights(monkeypatch):
    def only_relabel(scheduler, version):
        scheduler.set_weight_version(version or scheduler.outbox.weight_version)

    monkeypatch.setattr(Scheduler, "weights_changed", only_relabel)


def label_only_the_kv_of_prompts(monkeypatch):
    stamp = KvVersions.before_commit

    def stamp_but_skip_decodes(versions, plan, *rest):
        prompts = [scheduled_req for scheduled_req in plan.scheduled_reqs if len(scheduled_req.tokens) > 1]
        stamp(versions, StepPlan(prompts, plan.weight_version), *rest)

    monkeypatch.setattr(KvVersions, "before_commit", stamp_but_skip_decodes)


def label_tokens_at_commit(monkeypatch):
    commit = Scheduler.commit

    def commit_under_the_present_label(scheduler, result):
        scheduler.in_flight_steps[0].plan.weight_version = scheduler.outbox.weight_version
        commit(scheduler, result)

    monkeypatch.setattr(Scheduler, "commit", commit_under_the_present_label)


def verify_every_draft_token_under_the_first_edits(monkeypatch):
    commit = Draft.commit

    def commit_with_stale_edits(draft, length):
        commit(draft, length)
        for draft_token in draft.request.scheduled_req.draft_tokens:
            if not draft.request.constraint:
                draft_token.edits = draft.request.scheduled_req.edits

    monkeypatch.setattr(Draft, "commit", commit_with_stale_edits)


def free_under_a_transfer(monkeypatch):
    release = KvCacheManager.release

    def release_without_revoking(memory, req, pin=None):
        req.allocation.copies.clear()
        release(memory, req, pin)

    monkeypatch.setattr(KvCacheManager, "release", release_without_revoking)


def use_a_hit_whose_window_is_gone(monkeypatch):
    match_prefix = SlidingWindowManager.match_prefix

    def match_by_the_last_page_alone(manager, *args):
        with patch.object(manager, "lookback_pages", min(manager.lookback_pages, 1)):
            return match_prefix(manager, *args)

    monkeypatch.setattr(SlidingWindowManager, "match_prefix", match_by_the_last_page_alone)


def keep_the_windows_of_older_weights(monkeypatch):
    monkeypatch.setattr(SlidingWindowManager, "invalidate", lambda _: None)


def let_two_groups_decide_a_hit(monkeypatch):
    match_prefix = SlidingWindowManager.match_prefix

    def agree_if_later(manager, req, namespace, max_pages):
        table = match_prefix(manager, req, namespace, max_pages)
        if manager.index > 1 and len(table) < max_pages and manager.cached.locks:
            return [next(iter(manager.cached.locks))] * max_pages
        return table

    monkeypatch.setattr(SlidingWindowManager, "match_prefix", agree_if_later)


def keep_the_checkpoints_of_older_weights(monkeypatch):
    monkeypatch.setattr(RecurrentStateManager, "invalidate", lambda _: None)


def cache_a_checkpoint_that_no_step_wrote(monkeypatch):
    def without_checkpoints(*args):
        inputs = recurrent_inputs(*args)
        return replace(inputs, checkpoints=inputs.checkpoints[:0])

    monkeypatch.setattr("tests.sim.recurrent.recurrent_inputs", without_checkpoints)


def advance_a_state_twice(monkeypatch):
    monkeypatch.setattr(RecurrentStateManager, "can_rewind", True)
    plan_step = RecurrentStateManager.plan_step

    def plan_as_if_rewound(manager, req, namespace, start):
        states = manager.of(req.allocation)
        states.position = states.position and min(states.position, start)
        return plan_step(manager, req, namespace, start)

    monkeypatch.setattr(RecurrentStateManager, "plan_step", plan_as_if_rewound)


def replay_no_draft_token(monkeypatch):
    def without_replay(*args):
        inputs = recurrent_inputs(*args)
        return inputs if len(inputs.checkpoints) else replace(inputs, num_replayed=0 * inputs.num_replayed)

    monkeypatch.setattr("tests.sim.recurrent.recurrent_inputs", without_replay)


def restore_across_an_update(monkeypatch):
    monkeypatch.setattr(
        "headrace.features.hicache.connector.scope_of", lambda _, adapter, salts: scope_of(b"", adapter, salts)
    )


def decode_before_the_copy_ends(monkeypatch):
    monkeypatch.setattr(Offload, "done", property(lambda _: True, lambda *_: None), raising=False)


def keep_a_buffer_for_ever(monkeypatch):
    monkeypatch.setattr(HostOffloadManager, "free", lambda *_: None)


def keep_the_kv_of_a_block_before_its_last_change(monkeypatch):
    paint = BlockState.apply_step

    def update_and_forget(block_state, sampled, version):
        paint(block_state, sampled, version)
        block_state.has_changed = False

    monkeypatch.setattr(BlockState, "apply_step", update_and_forget)


def tell_no_decode_worker(monkeypatch):
    monkeypatch.setattr(PrefillConnector, "_cancel", lambda *_: None)


def send_no_notice(monkeypatch):
    monkeypatch.setattr(Notices, "send", lambda *_: None)


def let_lone_requests_wait(monkeypatch):
    monkeypatch.setattr(PrefillConnector, "_on_pairing_timeout", lambda *_: None)


def never_give_way(monkeypatch):
    monkeypatch.setattr(Claims, "_requeue_weaker", lambda *_: None)


def hand_on_the_whole_budget(monkeypatch):
    monkeypatch.setattr(Parking, "_begin_turn", lambda *_: None)


def run_on_after_an_aborted_link(monkeypatch):
    ended = Parking.on_finish
    monkeypatch.setattr(Parking, "on_finish", lambda parking, req, _: ended(parking, req, None))


@pytest.mark.parametrize(
    ("plant", "verdict", "seed"),
    [
        (leak_a_page, "pages do not add up", 5),
        (skip_a_list_on_abort, "missed .*PREFILL_LAUNCHED", 5),
        (abort_a_large_call_in_one_go, "a slice took", 34),
        (free_under_a_launched_step, "freed under a launched step", 1),
        (keep_the_kv_of_a_failed_step, "wrong tokens", 168),
        (keep_the_kv_of_older_weights, "wrong tokens", 10),
        (label_only_the_kv_of_prompts, "wrong prefill spans", 10),
        (label_tokens_at_commit, "wrong spans", 6),
        (verify_every_draft_token_under_the_first_edits, "wrong tokens", 0),
        (free_under_a_transfer, "a copy touched a page", 5),
        (use_a_hit_whose_window_is_gone, "wrong tokens|window page", 55),
        (keep_the_windows_of_older_weights, "wrong tokens", 42),
        (let_two_groups_decide_a_hit, "wrong tokens|window page", 143),
        (keep_the_checkpoints_of_older_weights, "wrong tokens", 352),
        (cache_a_checkpoint_that_no_step_wrote, "wrong tokens", 55),
        (advance_a_state_twice, "wrong tokens", 145),
        (replay_no_draft_token, "wrong tokens", 55),
        (restore_across_an_update, "wrong tokens", 40),
        (decode_before_the_copy_ends, "wrong tokens|a copy touched a page", 12),
        (keep_a_buffer_for_ever, "device pages do not add up", 12),
        (keep_the_kv_of_a_block_before_its_last_change, "wrong tokens", 4),
        (tell_no_decode_worker, "outlived its peer", 3),
        (send_no_notice, "only slow", 1),
        (let_lone_requests_wait, "outlived its peer", 7),
        (never_give_way, "deadlock", 1),
        (hand_on_the_whole_budget, "wrong tokens", 9),
        (run_on_after_an_aborted_link, "outlived its chain|out of turn|without a cause", 3),
    ],
)
def test_a_planted_bug_is_caught_with_its_seed(monkeypatch, plant, verdict, seed):
    """The search starts at a seed that has caught the bug before, which only saves time."""
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=verdict) as caught:
        simulate(20_000, seed)
    assert "--seed" in caught.value.__notes__[0]
    print(plant.__name__, caught.value.__notes__[0])
