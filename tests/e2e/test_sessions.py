import pytest

import headrace
from tests.support.server import wait_until

SHORT = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}
FIRST_PROMPT = list(range(1000, 1040))


def open_session(server, **options):
    response = server.post("/open_session", {"capacity_of_str_len": 1000} | options)
    assert response.status_code == 200, response.text
    return response.json()


def turn(server, session, ids, **params):
    body = {"input_ids": ids, "sampling_params": SHORT, "return_prompt_token_ids": True, "return_logprob": True}
    return server.generate(**body, session_params={"id": session, **params})


def history(reply):
    return reply["prompt_token_ids"] + reply["output_ids"]


def rid(reply):
    return reply["meta_info"]["id"]


def refusal(server, session, sampling=SHORT, **params):
    body = {"text": "a", "sampling_params": sampling, "session_params": {"id": session, **params}, "stream": True}
    response = server.post("/generate", body)
    assert response.status_code == 400 and "session_params" in response.text
    return response.text


@pytest.mark.parametrize("streaming", [False, True])
def test_a_turn_equals_the_concatenated_prompt(smol, streaming):
    session = open_session(smol, streaming=streaming)
    first = turn(smol, session, FIRST_PROMPT)
    second = turn(smol, session, [50, 60], rid=rid(first))
    branch = turn(smol, session, [70], rid=rid(first), offset=-2)
    assert second["meta_info"]["cached_tokens"] == 32
    smol.post("/close_session", {"session_id": session})
    for reply, prompt in ((second, [*history(first), 50, 60]), (branch, [*history(first)[:-2], 70])):
        plain = smol.generate(input_ids=prompt, sampling_params=SHORT, return_logprob=True, cache_salt=rid(reply))
        assert reply["meta_info"]["output_token_logprobs"] == plain["meta_info"]["output_token_logprobs"]
        assert (reply["text"], plain["meta_info"]["cached_tokens"]) == (plain["text"], 0)


def test_a_turn_picks_its_history(server):
    session = open_session(server)
    first = turn(server, session, [5, 6, 7])
    second = turn(server, session, [8], rid=rid(first))
    for params, kept in [
        ({}, []),
        ({"rid": rid(first), "offset": 0, "replace": False, "share_history": True}, history(first)),
        ({"rid": rid(second), "offset": None}, history(second)),
        ({"rid": rid(second), "offset": 2}, [5, 6]),
        ({"rid": rid(second), "offset": 10**30}, history(second)),
        ({"rid": rid(second), "drop_previous_output": True}, [*history(first), 8]),
        ({"rid": rid(second), "drop_previous_output": True, "offset": -1}, history(first)),
    ]:
        assert turn(server, session, [9], **params)["prompt_token_ids"] == [*kept, 9]
    assert turn(server, session, [], rid=rid(first))["prompt_token_ids"] == history(first)
    body = {"prompt": [9], "return_token_ids": True, "session_params": {"id": session, "rid": rid(first)}}
    assert server.post("/v1/completions", body).json()["choices"][0]["prompt_token_ids"] == [*history(first), 9]


def test_bad_turns_are_refused(two_slots):
    session = open_session(two_slots, session_id="mine")
    assert (session, two_slots.post("/open_session", {"session_id": "mine"}).status_code) == ("mine", 400)
    with two_slots.stream(text="a", rid="live", sampling_params=ENDLESS, session_params={"id": session}):
        for params in ({"rid": "live"}, {"rid": "unknown"}, {"replace": True}, {"ofset": 1}):
            refusal(two_slots, session, **params)
    for _ in range(2):
        assert two_slots.post("/close_session", {"session_id": session}).status_code == 200
    assert "closed" in refusal(two_slots, session)


def test_a_streaming_session_appends_one_turn_at_a_time_and_pins_its_kv(two_slots):
    session = open_session(two_slots, streaming=True)
    first = turn(two_slots, session, FIRST_PROMPT)
    assert two_slots.load()["num_used_tokens"] == 32  # its whole pages
    with two_slots.stream(text="a", rid="cut", sampling_params=ENDLESS, session_params={"id": session}) as frames:
        next(frames)
        assert "has not ended" in refusal(two_slots, session)
        assert turn(two_slots, session, [7], offset=-6)["prompt_token_ids"] == [*FIRST_PROMPT, 7]
        two_slots.post("/abort_request", {"rid": "cut"})
        assert [*frames][-1]["meta_info"]["finish_reason"]["type"] == "abort"
    invalid = two_slots.post("/generate", {"input_ids": [-1], "session_params": {"id": session}})
    assert invalid.status_code == 400
    assert turn(two_slots, session, [8])["prompt_token_ids"] == [*history(first), 8]
    for params in ({"offset": 3}, {"offset": -7}, {"drop_previous_output": True}, {"rid": rid(first)}):
        refusal(two_slots, session, **params)
    refusal(two_slots, session, SHORT | {"n": 2})
    two_slots.post("/close_session", {"session_id": session})


def test_a_session_closed_under_a_turn_is_freed_when_the_turn_ends(two_slots):
    session = open_session(two_slots, streaming=True)
    two_slots.post("/pause_generation", {})
    with two_slots.stream(input_ids=FIRST_PROMPT, sampling_params=SHORT, session_params={"id": session}) as frames:
        two_slots.post("/close_session", {"session_id": session})
        open_session(two_slots, streaming=True, session_id=session)
        two_slots.post("/continue_generation", {})
        assert len([*frames][-1]["output_ids"]) == 6
    wait_until(lambda: two_slots.load()["num_used_tokens"] == 0)
    assert turn(two_slots, session, [5])["prompt_token_ids"] == [5]
    two_slots.post("/close_session", {"session_id": session})


def test_an_idle_session_times_out(server):
    session = open_session(server, timeout=0.01)
    wait_until(lambda: server.post("/open_session", {"session_id": session, "timeout": 0.01}).status_code == 200)


def test_pins_are_evicted_in_a_small_pool_and_work_without_the_prefix_cache(tiny_model):
    with headrace.Engine(model_path=tiny_model, max_total_tokens=128, disable_radix_cache=True) as engine:
        sessions = [engine.open_session(1000, streaming=True) for _ in range(4)]

        def say(session, ids):
            return engine.generate(input_ids=ids, sampling_params=SHORT, session_params={"id": session})

        draft_slots = [say(session, FIRST_PROMPT) for session in sessions]
        kept, evicted = say(sessions[-1], [5]), say(sessions[0], [5])
        assert (kept["meta_info"]["cached_tokens"], evicted["meta_info"]["cached_tokens"]) == (32, 0)
        plain = engine.generate(input_ids=[*FIRST_PROMPT, *draft_slots[0]["output_ids"], 5], sampling_params=SHORT)
        assert kept["output_ids"] == evicted["output_ids"] == plain["output_ids"]
        assert len(engine.generate(input_ids=[5] * 122, sampling_params=SHORT)["output_ids"]) == 6
        engine.close_session(sessions[0])
        with pytest.raises(headrace.InvalidRequestError, match="no open session"):
            say(sessions[0], [5])
