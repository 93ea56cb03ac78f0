import json

import msgspec
import pytest

from headrace.clients.bench.load import LoadRun
from headrace.clients.bench.reply import Reply
from headrace.clients.bench.results import LatencyStats, latency, summarize
from headrace.clients.bench.workloads import Workload
from headrace.clients.remote_replies import decode_frame


def streamed(chunks, total):
    """Each chunk is its time, its text, and the count of tokens so far if the server gives one."""
    frames = [
        (when, {"choices": [{"text": text}], "usage": count and {"completion_tokens": count}})
        for when, text, count in chunks
    ]
    closing = {"choices": [{"finish_reason": "length"}], "usage": {"prompt_tokens": 7, "completion_tokens": total}}
    return Reply.gather([(when, decode_frame(json.dumps(frame))) for when, frame in [*frames, (9, closing)]], 9, True)


@pytest.mark.parametrize(
    ("chunks", "total", "gaps", "exact"),
    [
        ([(1, "a", None), (2, "b", None), (5, "c", None)], 3, [(1, 1), (3, 1)], True),
        ([(1, "a", 1), (2, "bcde", 5), (5, "f", 6)], 6, [(0.25, 4), (3, 1)], True),
        ([(1, "", 1), (2, "", 1), (3, "é", 2)], 2, [(2, 1)], True),  # a token without text, then a chunk without token
        ([(0, "", None), (1, "ab", None), (2, "cd", None)], 4, [(0.5, 2)], False),
        ([(1, "abcd", 4)], 4, [], True),
    ],
)
def test_the_tokens_of_a_chunk_share_its_wait(chunks, total, gaps, exact):
    reply = streamed(chunks, total)
    assert (reply.chunks[0][0], reply.token_gaps(), reply.counts_each_chunk) == (1, gaps, exact)


def test_percentiles_are_over_tokens_and_not_chunks():
    assert latency([(3, 1), (0.25, 98), (1, 1)]) == LatencyStats(mean=285, p50=250, p90=250, p99=1000)
    assert latency([(n, 1) for n in range(1, 101)]) == LatencyStats(mean=50_500, p50=50_000, p90=90_000, p99=99_000)


def test_only_completed_requests_count():
    reply = streamed([(1, "a", 1), (2, "b", 2)], 2)
    outcome = LoadRun(0, 10, [(0.5, reply), (0, reply)], ["Out of memory."])
    figures = summarize(outcome, Workload(requests=3, clients=3, own_prompt=7, output=2), [])
    assert msgspec.to_builtins(figures) == {
        "seconds": 10,
        "completed": 2,
        "failed": 1,
        "prompt_tokens": 14,
        "output_tokens": 4,
        "tokens_per_second": 0.4,
        "first_token_ms": {"mean": 750, "p50": 500, "p90": 1000, "p99": 1000},
        "inter_token_ms": {"mean": 1000, "p50": 1000, "p90": 1000, "p99": 1000},
        "request_ms": {"mean": 8750, "p50": 8500, "p90": 9000, "p99": 9000},
        "notes": ["1 of 3 failed: Out of memory."],
    }
