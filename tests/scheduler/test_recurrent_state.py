"""Recurrent state under the real scheduler, over the fake model. The rig's checker verifies every output."""

import random

import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq, ReachedLength, RestoredPrefix, UnpinReq
from headrace.core.request import Request
from headrace.core.sampling import LogprobOptions
from headrace.core.step import PAGE_TOKENS
from tests.sim.hicache import FlakyHostCache
from tests.sim.model import POISON
from tests.support.pair import Pair
from tests.support.rig import Rig, generate_req

START, END, THINK, END_THINK = 1, 2, 3, 4  # the simulator's chat markers
MODES = [{}, {"in_flight": 2}, {"max_draft_tokens": 4}]


def text(length, seed=0):
    return random.Random(seed).choices(range(5, POISON), k=length)


def message(*content):
    return [START, *content, END]


def hybrid(state_slots=64, **config):
    return Rig(**{"pool": 1024, "state_slots": state_slots} | config)


def ask(rig, prompt, new=1, **fields):
    reply = rig.submit(prompt, new, **fields)
    rig.run()
    return reply


def checkpoints(rig):
    return rig.snapshot.pools[-1].evictable


def assert_edits_are_cheap(rig, cached):
    for edit in range(1, len(cached)):
        hit = rig.scheduler.kv_cache.match_prefix(Request(generate_req(-1, [*cached[:edit], POISON, POISON], 1), 0.0))
        assert (hit.matched_pages - hit.num_pages) * PAGE_TOKENS <= len(cached) - edit


@pytest.mark.parametrize("config", MODES)
@pytest.mark.parametrize("state_slots", [2, 5, 64])
def test_a_growing_chat_recomputes_only_its_new_turn(config, state_slots):
    rig, history = hybrid(state_slots, **config), message(*text(50))
    slack = PAGE_TOKENS + config.get("max_draft_tokens", 0)
    for turn in range(6):
        prompt = [*history, *message(*text(21, turn + 1)), START]
        reply = ask(rig, prompt, 37)
        assert not turn or reply.last.cached_tokens >= len(history) - 1 - slack
        history = [*prompt, *reply.tokens, END]
    rig.finish()


@pytest.mark.parametrize("question_length", [20, 24, 25, 26, 27])
def test_a_chat_whose_template_drops_reasoning_resumes_before_it(question_length):
    rig, history = hybrid(8), message(*text(50))
    for turn in range(4):
        before_answer = [*history, *message(*text(question_length, turn + 1)), START, 9]
        reply = ask(rig, [*before_answer, THINK, 9], 90)
        assert reply.finish_info.recomputed_tokens == 0
        history = [*before_answer, *text(30, turn + 10), END]


def test_reasoning_that_is_kept_through_tool_calls_and_then_dropped_costs_nothing_before_it():
    rig = hybrid(8)
    question = [*message(*text(40)), *message(THINK, END_THINK, *text(30, 1)), *message(*text(90, 2)), START]
    prompt = [*question, THINK]
    for call in range(4):
        prompt += [*ask(rig, prompt, 60).tokens, END, *message(*text(70, call + 3)), START, THINK]
    reply = ask(rig, [*question, *text(100, 9)])
    assert (reply.last.cached_tokens, reply.finish_info.recomputed_tokens) == (len(question) // 16 * 16, 0)


@pytest.mark.parametrize(("prompt_length", "new"), [(600, 1), (20, 580), (300, 300)])
@pytest.mark.parametrize("config", MODES[:2])
def test_an_edit_recomputes_at_most_as_many_cached_tokens_as_lay_after_it(prompt_length, new, config):
    rig, prompt = hybrid(**config), [*message(*text(70)), *message(*text(prompt_length, 1))][:prompt_length]
    whole = prompt + ask(rig, prompt, new).tokens
    assert checkpoints(rig) <= 14
    assert_edits_are_cheap(rig, whole)
    reply = ask(rig, [*whole[:200], *text(9, 2)])
    assert reply.last.cached_tokens + reply.finish_info.recomputed_tokens == 192


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_edits_stay_cheap_and_checkpoints_few_as_a_chat_grows(drops_reasoning):
    rig, history = hybrid(128, pool=2048), message(*text(50))
    for turn in range(8):
        history += [*message(*text(40, turn + 1)), START]
        answer = ask(rig, history + [THINK] * drops_reasoning, 150).tokens
        assert_edits_are_cheap(rig, history if drops_reasoning else history + answer)
        history += [*(text(20, turn) if drops_reasoning else answer), END]
    assert drops_reasoning or checkpoints(rig) <= 20


@pytest.mark.parametrize("state_slots", [8, 64])
def test_a_new_chat_reuses_the_system_prompt_however_long_the_others_grew(state_slots):
    rig, system = hybrid(state_slots, pool=2048), message(*text(300))
    for chat in range(5):
        reply = ask(rig, [*system, *message(*text(200, chat + 1)), START], 200)
        assert reply.last.cached_tokens == (288 if chat else 0)


def test_a_new_chat_reuses_a_system_prompt_that_has_special_tokens_around_its_tools():
    rig, system = hybrid(), message(*text(40), START, *text(260, 1), START)
    replies = [ask(rig, [*system, *message(*text(500, chat + 2)), START]) for chat in range(2)]
    assert [reply.last.cached_tokens for reply in replies] == [0, 304]


@pytest.mark.parametrize(("state_slots", "chats"), [(3, 1), (8, 3), (12, 6)])
def test_chats_that_reason_take_turns_in_a_small_pool(state_slots, chats):
    rig, histories = hybrid(state_slots, chunk=512), [message(*text(50)) for _ in range(chats)]
    for turn in range(3):
        for chat, history in enumerate(histories):
            history += [*message(*text(20 + turn, 10 * chat + turn + 1)), START, 9]
            reply = ask(rig, [*history, THINK, 9], 70)
            assert not turn or reply.finish_info.recomputed_tokens == 0
            history += [*text(10, turn), END]


def test_reasoning_that_will_be_dropped_does_not_evict_what_edits_need():
    rig, prompt = hybrid(9), [*message(*text(500)), START]
    ask(rig, [*prompt, THINK], 300)
    assert_edits_are_cheap(rig, prompt)


def test_a_long_answer_keeps_the_system_prompt_in_a_pool_of_four():
    rig, system = hybrid(4, chunk=512), message(*text(300))
    ask(rig, [*system, *message(*text(40, 1)), START], 100)
    assert ask(rig, [*system, *message(*text(40, 2)), START]).last.cached_tokens == 288


def test_a_fork_without_markers_is_checkpointed_once_the_tree_has_seen_it():
    rig = hybrid()
    replies = [ask(rig, [*text(300), *text(500, seed)], 100) for seed in (1, 2, 3, 4)]
    assert [reply.last.cached_tokens for reply in replies] == [0, 256, 288, 288]
    assert [reply.finish_info.recomputed_tokens for reply in replies] == [0, 32, 0, 0]


@pytest.mark.parametrize("config", MODES)
def test_the_samples_of_one_prompt_compute_it_once(config):
    rig = hybrid(chunk=512, **config)
    replies = rig.submit_call(4, text(100), 20)
    rig.finish()
    assert [reply.last.cached_tokens for reply in replies] == [0, 96, 96, 96]
    assert rig.snapshot.totals.prefill_tokens == 100 + 3 * 4


def test_one_long_prompt_does_not_evict_what_other_chats_resume_from():
    rig = hybrid(10, pool=4096, chunk=512)
    chats = [text(100, seed) for seed in (1, 2, 3)]
    for prompt in (*chats, text(2000, 4)):
        ask(rig, prompt)
    assert [ask(rig, [*prompt, 9]).last.cached_tokens for prompt in chats] == [96] * 3


def test_an_aborted_prefill_resumes_from_its_last_chunk():
    rig = hybrid()
    rig.submit(text(1000))
    rig.steps(3)
    rig.send(AbortReq(abort_all=True))
    assert ask(rig, text(1000)).last.cached_tokens == 3 * 64


@pytest.mark.parametrize("config", MODES)
def test_a_retracted_request_resumes_from_its_last_checkpoint(config):
    rig = hybrid(preemption_threshold=0, batch_slots=1, **config)
    reply = rig.submit(text(100), 200)
    while len(reply.tokens) < 100:
        rig.step()
    rig.submit(text(5, 1), 1, priority=1)
    rig.finish()
    assert (reply.finish_info.reason, reply.last.num_retractions) == (ReachedLength(200), 1)
    assert rig.snapshot.totals.prefill_tokens <= 105 + PAGE_TOKENS + config.get("max_draft_tokens", 0)


def test_requests_wait_for_a_state_slot_and_are_never_retracted_for_one():
    rig = hybrid(3)
    replies = [rig.submit(text(10, seed), 50) for seed in range(5)]
    rig.steps(3)
    assert [reply.was_in for reply in replies] == [ListKind.DECODING] * 3 + [ListKind.WAITING] * 2
    rig.finish()
    assert rig.snapshot.totals.retractions == 0


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_failed_step_leaves_no_checkpoint(in_flight):
    rig = hybrid(in_flight=in_flight)
    failed = rig.submit(text(300))
    rig.steps(2)
    rig.runner.should_fail = lambda: True
    rig.run()
    rig.runner.should_fail = lambda: False
    assert isinstance(failed.finish_info.reason, Aborted) and checkpoints(rig) == 0
    assert ask(rig, text(300)).last.cached_tokens == 0
    rig.finish()


def test_a_hit_ends_before_the_prompt_logprobs_begin():
    rig = hybrid()
    ask(rig, text(200))
    assert 0 < ask(rig, text(200), logprobs=LogprobOptions(0, (), 150)).last.cached_tokens <= 150


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_session_pins_its_last_state(prefix_cache):
    rig = hybrid(8, prefix_cache=prefix_cache)
    history = text(100) + ask(rig, text(100), 50, pin="chat").tokens
    for seed in range(1, 12):
        ask(rig, text(50, seed))
    assert rig.snapshot.pools[-1].used == 1
    assert ask(rig, [*history, 9], pin="chat").last.cached_tokens == 144
    rig.send(UnpinReq("chat"))
    rig.finish()


def test_idle_sessions_leave_room_for_checkpoints():
    rig = hybrid(8)
    for seed in range(12):
        ask(rig, text(20, seed), pin=f"chat {seed}")
    ask(rig, text(100, 20))
    assert ask(rig, text(100, 20)).last.cached_tokens == 96


def test_a_recurrent_draft_model_recovers_from_its_rejected_tokens():
    rig, rounds = hybrid(max_draft_tokens=4), iter(range(10_000))
    rig.draft_model.mistake = lambda: 7 if next(rounds) % 8 == 2 else None
    drafts = ask(rig, text(100), 200).finish_info.drafts
    # Every other step has a wrong third token. A state that kept it would make nearly every later draft token wrong.
    assert 0.7 < drafts.accepted / drafts.proposed < 0.85


def test_a_recurrent_draft_model_serves_as_many_requests_as_it_has_slots_for():
    rig = hybrid(5, max_draft_tokens=4)
    replies = [rig.submit(text(10, seed), 60) for seed in range(4)]
    rig.finish()
    assert all(reply.finish_info.drafts.accepted == reply.finish_info.drafts.proposed > 0 for reply in replies)


@pytest.mark.parametrize("config", MODES)
def test_a_state_comes_back_from_the_host_cache_once_for_all_samples(config):
    host_cache = FlakyHostCache(1000)
    ask(hybrid(host_cache=host_cache, **config), text(200))
    rig = hybrid(host_cache=host_cache, **config)
    replies = rig.submit_call(3, text(200))
    rig.finish()
    assert [reply.last.restored for reply in replies] == [RestoredPrefix("host", 192), None, None]
    assert [reply.last.cached_tokens for reply in replies] == [192] * 3


def test_an_answer_comes_back_from_the_host_cache():
    host_cache = FlakyHostCache(1000)
    history = text(100) + ask(hybrid(host_cache=host_cache), text(100), 50).tokens
    assert ask(hybrid(host_cache=host_cache), history).last.cached_tokens == 144


@pytest.mark.parametrize("config", MODES)
def test_a_decode_worker_goes_on_from_the_prefill_workers_state(config):
    pair = Pair(state_slots=8, **config)
    replies = [pair.submit(text(length), 40)[1] for length in (1, 16, 17, 100, 100)]
    pair.finish()
    assert [reply.finish_info.reason for reply in replies] == [ReachedLength(40)] * 5
    assert pair.decode.snapshot.totals.prefill_tokens == 0
