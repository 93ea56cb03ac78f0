"""A client presses Stop and sends again at once."""

ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}


def test_the_id_of_a_dropped_stream_is_free_at_once(two_slots):
    for _ in range(10):
        with two_slots.stream(text="Hello", rid="again", sampling_params=ENDLESS) as frames:
            assert next(frames)["meta_info"]["id"] == "again"


def test_a_session_takes_its_next_turn_as_soon_as_one_is_dropped(two_slots):
    session = two_slots.http.post("/open_session", json={"streaming": True}).json()
    for _ in range(10):
        with two_slots.stream(text="Hello", session_params={"id": session}, sampling_params=ENDLESS) as frames:
            assert next(frames)["meta_info"]["prompt_tokens"] == 1
    two_slots.post("/close_session", {"session_id": session})
