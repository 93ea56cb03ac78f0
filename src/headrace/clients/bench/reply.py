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
        texts, finish_reason, usage, counted = [], None, Usage(), 0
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
            # A chunk without text still counts as a token if the server's running total has grown. A server that
            # reports only a final total does so in a closing chunk, which holds no token.
            reports_running_usage = counted or not chunks
            if streamed and (frame.text or (reports_running_usage and cumulative and cumulative > counted)):
                chunks.append((arrived, cumulative))
                counted = cumulative or 0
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
        return len(self.chunks) == self.output_tokens or all(cumulative for _, cumulative in self.chunks)

    def token_gaps(self) -> list[tuple[float, float]]:
        """Returns the inter-token latencies, as (seconds, number of tokens with that latency).

        The tokens of one chunk share the wait before it. Chunks without token counts are assumed to be equal in size.
        """
        if self.output_tokens is None or not self.chunks:
            return []
        tokens_per_chunk = self.output_tokens / len(self.chunks)
        counted = all(cumulative for _, cumulative in self.chunks)
        progress = [
            (when, cumulative if counted and cumulative else tokens_per_chunk * n)
            for n, (when, cumulative) in enumerate(self.chunks, 1)
        ]
        steps = [(end - start, after - before) for (start, before), (end, after) in pairwise(progress)]
        return [(seconds / tokens, tokens) for seconds, tokens in steps if tokens > 0]
