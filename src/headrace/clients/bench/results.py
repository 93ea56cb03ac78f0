"""The figures of a run, and the JSON file that keeps them."""

import codecs
from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.load import Run
from headrace.clients.bench.workloads import Workload

FORMAT: Final = 1  # rises when a field goes or changes its meaning
_MAX_FILE_BYTES: Final = 16 * 2**20
_MAX_ERRORS: Final = 5

Figure = Annotated[float, Meta(ge=0, le=1e15)]


class Latency(Struct, frozen=True):
    """In milliseconds."""

    mean: Figure
    p50: Figure
    p90: Figure
    p99: Figure


class Figures(Struct, frozen=True, kw_only=True):
    """Only completed requests count. A figure is None where the replies do not tell it."""

    seconds: Annotated[float, Meta(ge=1e-9)]
    completed: Annotated[int, Meta(ge=0, le=10**15)]
    failed: int
    prompt_tokens: int | None
    output_tokens: int | None
    tokens_per_second: Figure | None
    first_token_ms: Latency | None
    inter_token_ms: Latency | None
    request_ms: Latency | None
    notes: list[str]


class Result(Struct, frozen=True, kw_only=True):
    name: str
    url: str
    model: str
    date: str
    streamed: bool
    workload_name: str
    workload: Workload
    figures: Figures


class _Header(Struct):
    format: int


class _File(_Header):
    results: Annotated[list[Result], Meta(min_length=1)]


def summarise(run: Run, workload: Workload, notes: list[str]) -> Figures:
    replies = [reply for _, reply in run.replies]
    prompt_tokens = _total([reply.prompt_tokens for reply in replies])
    output_tokens = _total([reply.output_tokens for reply in replies])
    rated = prompt_tokens if workload.rates_prompt else output_tokens
    # Gaps from only the replies that have a count would be a biased sample.
    gaps = [] if output_tokens is None else [gap for reply in replies for gap in reply.token_gaps()]
    return Figures(
        seconds=run.seconds,
        completed=len(replies),
        failed=len(run.failures),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        tokens_per_second=None if rated is None else rated / run.seconds,
        first_token_ms=latency([(reply.chunks[0][0] - asked, 1) for asked, reply in run.replies if reply.chunks]),
        inter_token_ms=latency(gaps),
        request_ms=latency([(reply.ended - asked, 1) for asked, reply in run.replies]),
        notes=[*notes, *_caveats(run, workload)],
    )


def latency(samples: list[tuple[float, float]]) -> Latency | None:
    """From pairs of seconds and weight. A percentile is the smallest sample that so many do not exceed."""
    if not samples:
        return None
    ordered = sorted(samples)
    ranks = list(accumulate(weight for _, weight in ordered))
    p50, p90, p99 = (1000 * ordered[bisect_left(ranks, ranks[-1] * percent / 100)][0] for percent in (50, 90, 99))
    return Latency(1000 * sum(seconds * weight for seconds, weight in ordered) / ranks[-1], p50, p90, p99)


def _total(counts: list[int | None]) -> int | None:
    return sum(filter(None, counts)) if counts and None not in counts else None


def _caveats(run: Run, workload: Workload) -> list[str]:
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


def encode(results: list[Result]) -> str:
    return msgspec.json.format(msgspec.json.encode(_File(FORMAT, results))).decode() + "\n"


def read(path: Path) -> list[Result]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise BenchmarkError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a file of results.")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Header).format) != FORMAT:
            raise BenchmarkError(f"{path} has format {found}, and this version of Headrace reads format {FORMAT}.")
        return msgspec.json.decode(text, type=_File).results
    except OSError as error:
        raise BenchmarkError(f"{path}: {error.strerror}. A server's URL begins with http:// or https://.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BenchmarkError(f"{path} is not a file that `headrace bench --json` wrote: {error}") from None
