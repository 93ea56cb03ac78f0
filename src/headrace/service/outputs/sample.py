"""The state of one sample of one prompt, and the deltas in which its output is read."""

from copy import copy
from typing import Final, Literal

from msgspec import Struct

from headrace.core.errors import ConstraintError, InvalidRequestError, RequestError
from headrace.core.messages import (
    Aborted,
    FinishInfo,
    GenerateReq,
    ReachedLength,
    RequestOutput,
    RestoredPrefix,
)
from headrace.core.sampling import TokenLogprob
from headrace.service.chat.answer_plan import AnswerPlan
from headrace.service.outputs.answer_reader import AnswerReader
from headrace.service.protocol.adapter import LoadedAdapter
from headrace.service.protocol.sampling import Sampling
from headrace.service.resources.workers import InputSize
from headrace.text.chat.parsers.pieces import BrokenCall, CallEnd, Piece, broken_calls_as_text
from headrace.text.tokenizer import Tokenizer

Outcome = Literal["stop", "tool_calls", "length", "abort"]

_NO_PLAN: Final = AnswerPlan()
# Samples that have no output yet share these empty lists to save memory. `Sample.add` replaces them, and never mutates
# them.
_NO_TOKENS: Final[list[int]] = []
_NO_LOGPROBS: Final[list[TokenLogprob]] = []


class PageGroupReport(Struct, frozen=True, gc=False):
    """The result of one page group of a document: an entry of the API's `windows`."""

    first_page: int
    last_page: int
    text: str
    prompt_tokens: int
    completion_tokens: int
    finish_reason: Outcome


class Sample:
    """One output sequence of a call, which is one request in the engine.

    `add` buffers the engine's raw output, so a slow reader stalls no other request. `take` detokenizes and parses what
    has arrived since the last read.
    """

    __slots__ = (
        "__weakref__", "_adapter", "_has_broken_call", "_has_calls", "_has_siblings", "_logprobs", "_reader",
        "_restored", "_taken", "accepted", "cached_tokens", "completion_tokens", "dp_rank", "embedding", "finish_info",
        "first_token_at", "index", "last_output_at", "last_token_at", "num_retractions", "output_ids", "page_groups",
        "parents", "plan", "prompt_logprobs", "reasoning_tokens", "request", "rid", "sampling", "weight_version",
        "withheld",
    )  # fmt: skip

    def __init__(
        self,
        index: int,
        rid: str,
        parents: tuple[str, ...],
        sampling: Sampling,
        weight_version: str,
        *,
        dp_rank: int | None,
        request: GenerateReq | None = None,
        plan: AnswerPlan = _NO_PLAN,
        adapter: LoadedAdapter | None = None,
        has_siblings: bool = False,
    ) -> None:
        self.index = index
        self.rid = rid
        self.parents = parents
        self.sampling = sampling
        self.dp_rank = dp_rank  # None on a server with one replica, or if no replica was chosen
        self.request = request  # None if the sample was aborted before it was sent
        self.plan = plan
        self._has_siblings = has_siblings  # whether the call has other samples
        self._adapter = adapter  # The adapter cannot be unloaded until `release_adapter`.
        if adapter:
            adapter.enter(self)

        # The output so far.
        self.page_groups: list[PageGroupReport] | None = None  # Only a whole document's sample has these.
        self.accepted = False
        self.output_ids = _NO_TOKENS
        self.completion_tokens = 0
        self.reasoning_tokens = 0  # the reasoning tokens among those read so far
        self.cached_tokens = 0
        self._restored: RestoredPrefix | None = None
        self.num_retractions = 0
        self.weight_version = weight_version
        self.prompt_logprobs = _NO_LOGPROBS
        self.embedding = b""
        # How the sample finished, while a deferred reply holds its final output back.
        self.withheld: FinishInfo | None = None
        self.finish_info: FinishInfo | None = None
        self.first_token_at = 0.0
        self.last_token_at = 0.0
        self.last_output_at = 0.0
        self._logprobs = _NO_LOGPROBS
        self._reader: AnswerReader | None = None
        self._has_calls = self._has_broken_call = False
        self._taken: int | None = None  # tokens read so far; None before the first read

    @property
    def prompt_index(self) -> int:
        return self.index // self.sampling.n

    @property
    def prompt_ids(self) -> list[int]:
        return self.request.prompt if self.request else []

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids)

    @property
    def cached_by_tier(self) -> dict[str, int]:
        """The number of cached prompt tokens by where they were found: "device", or HiCache's "host" or "storage"."""
        if self._restored is None:
            return {"device": self.cached_tokens}
        return {"device": self.cached_tokens - self._restored.tokens, self._restored.tier: self._restored.tokens}

    @property
    def logprobs_per_token(self) -> int:
        options = self.request.logprobs if self.request else None
        return 0 if options is None else 1 + options.top + len(options.token_ids)

    @property
    def failure(self) -> RequestError | None:
        """The error that ended the sample and fails its whole call, if any. A requested abort is not an error."""
        return None if self.violation else self._error

    @property
    def violation(self) -> RequestError | None:
        """The schema violation that ended the sample, if its call has other samples, which may well be valid.

        Such a sample finishes as an abort that carries this error, and the call goes on.
        """
        reason = self.finish_info.reason if self.finish_info else None
        return self._error if self._has_siblings and isinstance(reason, Aborted) and reason.violates_schema else None

    @property
    def _error(self) -> RequestError | None:
        reason = self.finish_info.reason if self.finish_info else None
        if not isinstance(reason, Aborted) or reason.status is None:
            return None
        if reason.status == 400:
            error = ConstraintError if reason.by_constraint else InvalidRequestError
            return error(reason.parts or reason.message, self.plan.grammar.kind if self.plan.grammar else None)
        return RequestError(reason.message, reason.status)

    @property
    def outcome(self) -> Outcome | None:
        """The chat finish reason, once the final output has been read.

        It is "tool_calls" only if the model stopped by itself, and every call that the client has seen is complete.
        """
        if self.finish_info is None:
            return None
        if isinstance(self.finish_info.reason, Aborted):
            return "abort"
        if isinstance(self.finish_info.reason, ReachedLength):
            return "length"
        return "tool_calls" if self._has_calls and not self._has_broken_call else "stop"

    def release_adapter(self) -> None:
        if self._adapter:
            self._adapter.leave(self)
            self._adapter = None

    def add(self, output: RequestOutput, now: float) -> None:
        if output.tokens:
            self.first_token_at = self.first_token_at or now
            self.last_token_at = now
        self.last_output_at = now
        self.output_ids = self.output_ids or []
        self.output_ids += output.tokens
        self.completion_tokens += len(output.tokens)
        self.cached_tokens, self._restored = output.cached_tokens, output.restored
        self.num_retractions = output.num_retractions
        self.withheld = self.withheld or output.withheld
        self.finish_info, self.embedding = output.finish_info, output.embedding
        finish_info = self.finish_info or self.withheld
        self.weight_version = finish_info.weight_spans[-1].version if finish_info else output.weight_version
        if output.logprobs:
            self._logprobs = self._logprobs or []
            self._logprobs += output.logprobs
        if output.prompt_logprobs:
            self.prompt_logprobs = self.prompt_logprobs + output.prompt_logprobs

    def take(self, tokenizer: Tokenizer, whole: bool = False) -> "Delta":
        """Returns the output since the last call, and marks it as read.

        `whole` says that this is the only read, for a reply that is not streamed. A broken call is then only text.
        """
        start, self._taken = self._taken, self.completion_tokens
        tokens = self.output_ids[start:]
        text, pieces = self._read(tokenizer, tokens)
        if whole:
            pieces = broken_calls_as_text(pieces)
        for piece in pieces:
            self._has_calls |= isinstance(piece, CallEnd)
            self._has_broken_call |= isinstance(piece, BrokenCall)
        return Delta(self, start is None, text, pieces, tokens, self._logprobs[start:])

    def preview(self, tokenizer: Tokenizer) -> "Delta":
        """Returns the complete output of a sample whose final output the engine is withholding for a deferred reply.

        The result is what the client will get once the reply is released. Nothing is marked as read.
        """
        released = copy(self)
        released.finish_info, released._reader, released._taken = self.withheld, None, None
        return released.take(tokenizer, whole=True)

    def _read(self, tokenizer: Tokenizer, tokens: list[int]) -> tuple[str, list[Piece]]:
        stop = self.request.stop if self.request else self.sampling.stop
        reader = self._reader or AnswerReader(tokenizer, self.prompt_ids, stop, self.sampling.trim_stop, self.plan)
        self._reader = None if self.finish_info else reader
        # If a withheld sample was aborted, use its original finish reason here, so that its text is still trimmed at
        # the stop string or stop token.
        reason = (self.withheld or self.finish_info).reason if self.finish_info else None
        text_and_pieces = reader.read(tokens, reason)
        self.reasoning_tokens = reader.reasoning_tokens
        return text_and_pieces


class Delta(Struct, gc=False):
    """A sample's output since the last read. `sample` is live, and may change at the reader's next `await`."""

    sample: Sample
    first: bool  # whether this is the sample's first delta
    text: str
    pieces: list[Piece]  # `text`, parsed into reasoning, text and tool calls
    tokens: list[int]
    logprobs: list[TokenLogprob]


def format_size(deltas: list[Delta]) -> InputSize:
    """Estimates the work of formatting `deltas`, to decide whether it needs a worker thread.

    A sample's first delta also counts the prompt's token ids and logprobs.
    """
    logprobs = prompt_ids = 0
    for delta in deltas:
        sample, rows = delta.sample, len(delta.logprobs)
        if delta.first:
            rows += len(sample.prompt_logprobs)
            prompt_ids += len(sample.prompt_ids)
        logprobs += rows * sample.logprobs_per_token
    return InputSize(items=len(deltas), costly_values=logprobs, cheap_values=prompt_ids)
