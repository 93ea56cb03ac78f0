import pytest

from headrace.core.messages import AbortReq


@pytest.mark.parametrize(
    ("abort_req", "rid", "parents", "expected"),
    [
        (AbortReq("a1"), "a1", (), True),
        (AbortReq("a1"), "a10", (), False),
        (AbortReq("a1"), "a1_0", ("a1",), True),
        (AbortReq("a1"), "a1_0", (), False),
        (AbortReq("a1"), "a1_2_1", ("a1", "a1_2"), True),
        (AbortReq("a1_2"), "a1_2_1", ("a1", "a1_2"), True),
        (AbortReq("a1_1"), "a1_2_1", ("a1", "a1_2"), False),
        (AbortReq("a1", prefix=True), "a10", (), True),
        (AbortReq("a1", prefix=True), "ba1", (), False),
        (AbortReq(""), "a1", (), False),
        (AbortReq(""), "", (), False),
        (AbortReq("", prefix=True), "a1", (), False),
        (AbortReq(abort_all=True), "a1", (), True),
    ],
)
def test_matches(abort_req, rid, parents, expected):
    assert abort_req.matches(rid, parents) is expected
