import pytest

from headrace import InvalidRequestError
from headrace.service.dispatch.ids import MAX_RECENT_IDS, RECENT_ID_SECONDS, IdRegistry


def test_an_early_abort_is_forgotten_in_time():
    now = [0.0]
    ids = IdRegistry(lambda: now[0])
    ids.note_abort("a")
    ids.note_abort("b")
    now[0] = RECENT_ID_SECONDS - 1
    assert ids.take_early_aborts(["a", "a1"]) == ["a"]
    now[0] = RECENT_ID_SECONDS + 1
    assert ids.take_early_aborts(["b"]) == []


def test_only_so_many_early_aborts_are_kept():
    ids = IdRegistry(lambda: 0.0)
    for number in range(MAX_RECENT_IDS + 1):
        ids.note_abort(str(number))
    assert ids.take_early_aborts(["0", "1"]) == ["1"]


def test_an_abort_of_a_live_or_just_finished_request_spares_its_retry():
    ids = IdRegistry(lambda: 0.0)
    ids.claim(["a"])
    ids.note_abort("a")
    ids.release(["a"])
    ids.note_abort("a")
    assert ids.take_early_aborts(["a"]) == []


def test_a_refused_claim_takes_no_id():
    ids = IdRegistry()
    ids.claim(["a"])
    with pytest.raises(InvalidRequestError, match="'a'"):
        ids.claim(["b", "a"])
    ids.claim(["b"])
