"""What one request did, and when."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from headrace.clients.remote_replies import Frame, Usage


@dataclass(frozen=True, kw_only=True)
class Reply:
    """Times are from `time.perf_counter`. A count is None where the server did not give it."""

    text: str
    finish_reason: str | None
    prompt_tokens: int | None
    output_tokens: int | None
    chunks: list[tuple[float, int | None]]  # when output arrived, and how many tokens had by then
    ended: float

    @classmethod
    def gather(cls, frames: Iterable[tuple[float, Frame]], ended: float, streamed: bool) -> "Reply":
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
            so_far = frame.usage.completion_tokens if frame.usage else None
            # A token may have no text. A closing chunk that only gives the total, though, brings no token.
            counts_as_it_goes = counted or not chunks
            if streamed and (frame.text or (counts_as_it_goes and so_far and so_far > counted)):
                chunks.append((arrived, so_far))
                counted = so_far or 0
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
        return len(self.chunks) == self.output_tokens or all(so_far for _, so_far in self.chunks)

    def token_gaps(self) -> list[tuple[float, float]]:
        """Seconds between tokens, each with how many tokens waited that long.

        The tokens of one chunk share the wait before it. Where chunks are not counted, they are taken to be equal.
        """
        if self.output_tokens is None or not self.chunks:
            return []
        each = self.output_tokens / len(self.chunks)
        counted = all(so_far for _, so_far in self.chunks)
        marks = [(when, so_far if counted and so_far else each * n) for n, (when, so_far) in enumerate(self.chunks, 1)]
        steps = [(end - start, after - before) for (start, before), (end, after) in pairwise(marks)]
        return [(seconds / tokens, tokens) for seconds, tokens in steps if tokens > 0]
