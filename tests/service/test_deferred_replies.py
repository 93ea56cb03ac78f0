import asyncio
import json
import queue
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest

import headrace
from tests.support.server import TIMEOUT, wait_until

# The forced answer ends in a token that would show, if it were not trimmed.
FULL_STOP = 30
PARAMS = {"regex": r"red green\.", "stop_token_ids": [FULL_STOP], "skip_special_tokens": False}


@pytest.fixture(scope="module")
def shared_engine(tiny_model):
    with headrace.Engine(model_path=tiny_model, max_total_tokens=4096, max_running_requests=1) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    shared_engine.defer_replies(None)
    assert shared_engine.generate("a", PARAMS)["text"] == "red green"


def hold_replies(engine):
    """Return a function that waits for the next withheld reply, and gives it with its future."""
    held = queue.SimpleQueue()

    def hook(reply):
        held.put((reply, future := Future()))
        return future

    engine.defer_replies(hook)
    return lambda: held.get(timeout=TIMEOUT)


def finish_reasons(frames):
    return [frame["meta_info"]["finish_reason"] for frame in frames if frame["meta_info"]["finish_reason"]]


def test_a_reply_waits_for_its_future_and_holds_neither_slot_nor_kv(engine):
    next_held = hold_replies(engine)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(engine.generate, "a", PARAMS, return_logprob=True)
        seen, future = next_held()
        engine.defer_replies(None)
        assert engine.generate("b", PARAMS)["text"] == "red green"
        assert engine.flush_cache().success and not pending.done()
        future.set_result(None)
    reply = pending.result()
    assert reply["meta_info"].pop("e2e_latency") > seen["meta_info"].pop("e2e_latency")
    assert reply == seen and (reply["text"], reply["output_ids"][-1]) == ("red green", FULL_STOP)


@pytest.mark.parametrize(
    ("outcome", "kind", "status"),
    [("success", "stop", None), ("failure", "abort", 500), ("cancelled", "abort", 500), ("abort", "abort", None)],
)
def test_each_outcome_ends_a_stream_once(engine, outcome, kind, status):
    next_held = hold_replies(engine)
    stream = engine.generate("a", PARAMS, stream=True, rid="held")
    seen, future = next_held()
    {
        "success": lambda: future.set_result(None),
        "failure": lambda: future.set_exception(OSError("disk full")),
        "cancelled": future.cancel,
        "abort": lambda: engine.abort("held"),
    }[outcome]()
    frames = list(stream)
    (reason,) = finish_reasons(frames)
    assert (reason["type"], reason.get("status_code")) == (kind, status)
    assert (frames[-1]["text"], frames[-1]["output_ids"]) == ("red green", seen["output_ids"])
    assert future.cancelled() == (outcome in ("cancelled", "abort"))


def test_a_stream_that_is_read_meanwhile_shows_no_stop_token(engine):
    engine.defer_replies(lambda reply: asyncio.sleep(0.05))
    frames = list(engine.generate("a", PARAMS, stream=True))
    assert len(finish_reasons(frames)) == 1 and all("red green".startswith(frame["text"]) for frame in frames)


def test_closing_a_stream_cancels_its_future(engine):
    next_held = hold_replies(engine)
    stream = engine.generate("a", PARAMS, stream=True)
    _, future = next_held()
    stream.close()
    wait_until(future.cancelled)


def test_a_hook_sees_each_sample_and_may_ask_for_no_delay(engine):
    seen = []
    engine.defer_replies(lambda reply: seen.append(reply["meta_info"]["id"]))
    assert len(engine.generate("a", PARAMS | {"n": 2}, rid="r")) == 2
    assert seen == ["r_0", "r_1"]


def test_a_broken_hook_fails_only_its_request(engine):
    async def fail_later(reply):
        raise OSError("disk full")

    async def exit_later(reply):
        sys.exit("gave up")

    for hook, cause in [
        (lambda reply: sys.exit("gave up"), "gave up"),
        (exit_later, "gave up"),
        (lambda reply: 1 / 0, "ZeroDivisionError"),
        (lambda reply: "no future", "TypeError"),
        (fail_later, "disk full"),
        (lambda reply: engine.flush_cache(), "blocking call"),
    ]:
        engine.defer_replies(hook)
        with pytest.raises(headrace.RequestError, match=cause) as error:
            engine.generate("a", PARAMS)
        assert error.value.status == 500


def test_a_future_may_belong_to_the_callers_loop(engine):
    async def ask():
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        engine.defer_replies(lambda reply: loop.call_soon_threadsafe(loop.call_later, 0.01, finish) and future)

        def finish():
            future.set_result(None)

        return await engine.async_generate("a", PARAMS)

    assert asyncio.run(ask())["text"] == "red green"


def test_shutdown_answers_withheld_requests_and_cancels_their_work(tiny_model):
    with ThreadPoolExecutor() as pool, headrace.Engine(model_path=tiny_model, max_total_tokens=4096) as engine:
        next_held = hold_replies(engine)
        pending = [pool.submit(engine.generate, "a", {"max_new_tokens": 1})]
        _, future = next_held()
        reached = []
        engine.defer_replies(lambda reply: reached.append(reply) or asyncio.Event().wait())
        pending.append(pool.submit(engine.generate, "a", {"max_new_tokens": 1}))
        streamed = pool.submit(list, engine.generate("a", {"max_new_tokens": 1}, stream=True))
        wait_until(lambda: len(reached) == 2)
    assert [each.exception().status for each in pending] == [503, 503] and future.cancelled()
    assert [reason["status_code"] for reason in finish_reasons(streamed.result())] == [503]


def test_the_example_saves_what_it_prints(tiny_model, tmp_path):
    script, saved_path = Path(__file__).parents[2] / "examples/save_before_reply.py", tmp_path / "answers.jsonl"
    result = subprocess.run(
        [sys.executable, script, tiny_model, saved_path], capture_output=True, text=True, check=True
    )
    printed = [json.loads(line.removeprefix("Saved: ")) for line in result.stdout.splitlines()]
    saved = [json.loads(line)["text"] for line in saved_path.read_text().splitlines()]
    assert len(printed) == 2 and sorted(printed) == sorted(saved)
