"""One benchmark reply: its token counts and the arrival time of each chunk."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from headrace.clients.remote_replies import Frame, Usage


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A finished reply. Times are from `time.perf_counter`. A count is None if the server did not report it."""

    text: str
    finish_reason: str | None
    prompt_tokens: int | None
    output_tokens: int | None
    chunks: list[tuple[float, int | None]]  # each chunk's arrival time and cumulative token count
    ended: float

    @classmethod
    def gather(cls, frames: Iterable[tuple[float, Frame]], ended: float, streamed: bool) -> "Reply":
        """Builds a reply from its frames, each of which comes with its arrival time."""
        texts, finish_reason, usage, tokens_so_far = [], None, Usage(), 0
        chunks: list[tuple[float, int | None]] = []
        for arrived, frame in frames:
            # Some servers fill the usage with zeros.
            if frame.usage and (frame.usage.prompt_tokens or frame.usage.completion_tokens):
                usage = frame.usage
            if not frame.choices:
                continue
            texts.append(frame.text)
            finish_reason = frame.choices[0].finish_reason or finish_reason
            cumulative = frame.usage.completion_tokens if frame.usage else None
            # A chunk can hold a token that has no text. Such a chunk is recorded if the server's running token count
            # has grown. But some servers report only a final count, in a closing chunk that holds no token. To tell the
            # two apart, a count is trusted only if the previous recorded chunk had one too, or if this chunk is the
            # first.
            reports_running_usage = tokens_so_far or not chunks
            if streamed and (frame.text or (reports_running_usage and cumulative and cumulative > tokens_so_far)):
                chunks.append((arrived, cumulative))
                tokens_so_far = cumulative or 0
        return cls(
            text="".join(texts),
            finish_reason=finish_reason,
            prompt_tokens=usage.prompt_tokens or None,
            output_tokens=usage.completion_tokens,
            chunks=chunks,
            ended=ended,
        )

    @property
    def counts_each_chunk(self) -> bool:
        """Whether the number of tokens in every chunk is known, because each has one token or reports a count."""
        return len(self.chunks) == self.output_tokens or all(cumulative for _, cumulative in self.chunks)

    def token_gaps(self) -> list[tuple[float, float]]:
        """Returns the inter-token latencies, as (seconds, number of tokens with that latency).

        The time since the previous chunk is divided equally among a chunk's tokens. If the server did not report a
        token count with every chunk, all chunks are assumed to hold the same number of tokens.
        """
        if self.output_tokens is None or not self.chunks:
            return []
        tokens_per_chunk = self.output_tokens / len(self.chunks)
        has_counts = all(cumulative for _, cumulative in self.chunks)
        progress = [
            (when, cumulative if has_counts and cumulative else tokens_per_chunk * n)
            for n, (when, cumulative) in enumerate(self.chunks, 1)
        ]
        intervals = [(end - start, after - before) for (start, before), (end, after) in pairwise(progress)]
        return [(seconds / tokens, tokens) for seconds, tokens in intervals if tokens > 0]
