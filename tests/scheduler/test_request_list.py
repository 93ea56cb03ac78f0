import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq
from headrace.core.request import Request
from headrace.core.snapshot import ListStats
from headrace.scheduler.request_list import ListError, RequestList, move
from tests.support.rig import Rig, generate_req


class PlainList(RequestList):
    def _end(self, req, reason):
        raise NotImplementedError


def request(serial, **fields):
    return Request(generate_req(serial, [1, 2, 3], 1, **fields), 0.0)


def filled(kind, *reqs):
    requests = PlainList(kind, lambda: 0.0)
    for req in reqs:
        requests.join(req)
    return requests


def test_keeps_join_order_and_holds_by_identity():
    a, b, c = request(5), request(1), request(3)
    requests = filled(ListKind.WAITING, a, b, c)
    requests.leave(a)
    requests.join(a)
    assert list(requests) == [b, c, a]
    assert request(5) not in requests
    with pytest.raises(ListError):
        requests.leave(request(5))


def test_a_request_cannot_join_a_second_list():
    req = request(0)
    filled(ListKind.WAITING, req)
    with pytest.raises(ListError, match="cannot join decoding"):
        filled(ListKind.DECODING, req)


@pytest.mark.parametrize("intruder", ["stranger", "twice"])
def test_a_bad_move_changes_nothing(intruder):
    a, b = request(0), request(1)
    src, dst = filled(ListKind.WAITING, a, b), filled(ListKind.DECODING)
    with pytest.raises(ListError):
        move([a, b, request(2) if intruder == "stranger" else a], src, dst)
    assert (list(src), list(dst), a.owner) == ([a, b], [], ListKind.WAITING)


def test_take_and_clear_return_what_they_remove():
    a1, child, a10 = request(0, rid="a1"), request(1, rid="a1_0", parents=("a1",)), request(2, rid="a10")
    requests = filled(ListKind.WAITING, a1, child, a10)
    assert requests.take(AbortReq("a1")) == [a1, child]
    assert requests.stats() == ListStats(1, 3)
    assert requests.clear() == [a10]
    assert (requests.stats(), a10.owner) == (ListStats(0, 0), None)


def test_every_kind_has_a_list_even_when_its_feature_is_off():
    lists = Rig().scheduler.request_lists()
    assert {kind: (requests.kind, len(requests)) for kind, requests in lists.items()} == {k: (k, 0) for k in ListKind}
