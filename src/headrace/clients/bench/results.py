"""Computes a run's metrics, and reads and writes the JSON results file."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.load import LoadRun
from headrace.clients.bench.workloads import Workload

FORMAT: Final = 1  # incremented when a field is removed or changes its meaning
_MAX_FILE_BYTES: Final = 16 * 2**20
_MAX_ERRORS: Final = 5

Measurement = Annotated[float, Meta(ge=0, le=1e15)]


class LatencyStats(Struct, frozen=True):
    """A latency distribution, in milliseconds."""

    mean: Measurement
    p50: Measurement
    p90: Measurement
    p99: Measurement


class BenchMetrics(Struct, frozen=True, kw_only=True):
    """Metrics over the completed requests. A metric is None if the replies lack the data for it."""

    seconds: Annotated[float, Meta(ge=1e-9)]
    completed: Annotated[int, Meta(ge=0, le=10**15)]
    failed: int
    prompt_tokens: int | None
    output_tokens: int | None
    tokens_per_second: Measurement | None
    first_token_ms: LatencyStats | None
    inter_token_ms: LatencyStats | None
    request_ms: LatencyStats | None
    notes: list[str]


class BenchResult(Struct, frozen=True, kw_only=True):
    name: str
    url: str
    model: str
    date: str
    streamed: bool
    workload_name: str
    workload: Workload
    figures: BenchMetrics


class _Header(Struct):
    format: int


class _File(_Header):
    results: Annotated[list[BenchResult], Meta(min_length=1)]


def summarize(run: LoadRun, workload: Workload, notes: list[str]) -> BenchMetrics:
    replies = [reply for _, reply in run.replies]
    prompt_tokens = _total([reply.prompt_tokens for reply in replies])
    output_tokens = _total([reply.output_tokens for reply in replies])
    throughput_tokens = prompt_tokens if workload.rates_prompt else output_tokens
    # Inter-token latencies need each reply's token count. If any reply lacks it, none are reported, because the
    # remaining replies would be a biased sample.
    gaps = [] if output_tokens is None else [gap for reply in replies for gap in reply.token_gaps()]
    return BenchMetrics(
        seconds=run.seconds,
        completed=len(replies),
        failed=len(run.failures),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        tokens_per_second=None if throughput_tokens is None else throughput_tokens / run.seconds,
        first_token_ms=latency([(reply.chunks[0][0] - sent_at, 1) for sent_at, reply in run.replies if reply.chunks]),
        inter_token_ms=latency(gaps),
        request_ms=latency([(reply.ended - sent_at, 1) for sent_at, reply in run.replies]),
        notes=[*notes, *_caveats(run, workload)],
    )


def latency(samples: list[tuple[float, float]]) -> LatencyStats | None:
    """Summarizes (seconds, weight) pairs, in which a weight of n counts as n measurements of that latency.

    Percentiles use the nearest-rank method, without interpolation.
    """
    if not samples:
        return None
    ordered = sorted(samples)
    cumulative_weights = list(accumulate(weight for _, weight in ordered))
    p50, p90, p99 = (
        1000 * ordered[bisect_left(cumulative_weights, cumulative_weights[-1] * percent / 100)][0]
        for percent in (50, 90, 99)
    )
    return LatencyStats(
        1000 * sum(seconds * weight for seconds, weight in ordered) / cumulative_weights[-1], p50, p90, p99
    )


def _total(counts: list[int | None]) -> int | None:
    return sum(filter(None, counts)) if counts and None not in counts else None


def _caveats(run: LoadRun, workload: Workload) -> list[str]:
    replies = [reply for _, reply in run.replies]
    counted = [reply for reply in replies if reply.output_tokens is not None]
    caveats = {
        "gave no token count, so the figures that need one are missing.": sum(
            None in (reply.prompt_tokens, reply.output_tokens) for reply in replies
        ),
        f"did not have the {workload.output:,} output tokens asked for. Their true length counts.": sum(
            reply.output_tokens != workload.output for reply in counted
        ),
        "came in chunks of unstated size, which are taken to be equal.": sum(
            not reply.counts_each_chunk for reply in counted
        ),
    }
    caveats |= {f"failed: {error}": count for error, count in Counter(run.failures).most_common(_MAX_ERRORS)}
    return [f"{count:,} of {workload.requests:,} {caveat}" for caveat, count in caveats.items() if count]


def encode(results: list[BenchResult]) -> str:
    return msgspec.json.format(msgspec.json.encode(_File(FORMAT, results))).decode() + "\n"


def read(path: Path) -> list[BenchResult]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise BenchmarkError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a file of results.")
        text = data.decode("utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Header).format) != FORMAT:
            raise BenchmarkError(f"{path} has format {found}, and this version of Headrace reads format {FORMAT}.")
        return msgspec.json.decode(text, type=_File).results
    except OSError as error:
        raise BenchmarkError(f"{path}: {error.strerror}. A server's URL begins with http:// or https://.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BenchmarkError(f"{path} is not a file that `headrace bench --json` wrote: {error}") from None
