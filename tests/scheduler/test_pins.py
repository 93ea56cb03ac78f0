import pytest

from headrace.core.messages import AbortReq, ReachedLength, UnpinReq
from tests.support.rig import Rig, tokens


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_pinned_kv_outlives_other_traffic(prefix_cache):
    rig = Rig(pool=160, prefix_cache=prefix_cache)
    first = rig.submit(tokens(60), 10, pin="chat")
    for stem in range(1, 9):
        rig.run()
        rig.submit(tokens(60, stem))
    rig.run()
    assert (rig.snapshot.pool.used, rig.snapshot.pool.pinned_sessions) == (64, 1)
    second = rig.submit(tokens(60) + first.tokens + [1], pin="chat")
    rig.run()
    assert second.last.cached_tokens == 64
    rig.send(UnpinReq("chat"))
    rig.finish()


@pytest.mark.parametrize(("prompt", "new"), [(150, 10), (10, 150)])
def test_pins_give_way_to_a_request_that_needs_the_whole_pool(prompt, new):
    rig = Rig(pool=160)
    for stem in (1, 2):
        rig.submit(tokens(65, stem), 1, pin=f"chat-{stem}")
        rig.run()
    reply = rig.submit(tokens(prompt), new)
    rig.finish()
    assert (reply.finish_info.reason, reply.last.num_retractions) == (ReachedLength(new), 0)


def test_a_turn_that_needs_room_unpins_another_session_before_its_own():
    rig = Rig(pool=160)
    for stem in (1, 2):
        rig.submit(tokens(65, stem), 1, pin=f"chat-{stem}")
        rig.run()
    turn = rig.submit(tokens(140, 1), pin="chat-1")
    rig.step()
    rig.send(AbortReq(turn.spec.rid))
    assert (rig.snapshot.pool.pinned_sessions, rig.snapshot.pool.used) == (1, 64)
