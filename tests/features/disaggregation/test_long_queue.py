"""A prefill worker's work for each request does not grow with its queue."""

import sys

import pytest

from headrace.features.disaggregation.claims import Claims
from tests.support.pair import Pair
from tests.support.rig import tokens


def lines_for_each_request(monkeypatch, count, **options):
    """Counts the lines of Python that run inside `Claims.arrange`."""
    lines, arrange = 0, Claims.arrange

    def count_line(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count_line

    def traced(claims):
        tracer = sys.gettrace()
        sys.settrace(count_line)
        try:
            arrange(claims)
        finally:
            sys.settrace(tracer)

    pair = Pair(batch_slots=2, **options)
    with monkeypatch.context() as patch:
        patch.setattr(Claims, "arrange", traced)
        replies = [pair.submit(tokens(4), 2)[1] for _ in range(count)]
        pair.finish()
    assert [len(reply.tokens) for reply in replies] == [2] * count
    return lines / count


@pytest.mark.parametrize("attempts", [0, 2])
@pytest.mark.parametrize("after_prefill", [False, True])
def test_ten_times_the_queue_costs_no_more_for_each_request(monkeypatch, attempts, after_prefill):
    short, long = (
        lines_for_each_request(monkeypatch, count, attempts=attempts, after_prefill=after_prefill)
        for count in (20, 200)
    )
    assert 0 < long < 1.25 * short
