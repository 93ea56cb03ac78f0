"""One sample of one prompt, and the pieces in which it is read."""

from copy import copy
from typing import Final, Literal

from msgspec import Struct

from headrace.core.errors import ConstraintError, InvalidRequestError, RequestError
from headrace.core.messages import (
    Aborted,
    Bootstrap,
    ChainLink,
    FinishInfo,
    GenerateReq,
    ReachedLength,
    RequestOutput,
    RestoredPrefix,
)
from headrace.core.sampling import TokenLogprob
from headrace.service.chat.chat_model import AnswerPlan
from headrace.service.outputs.answer_reader import AnswerReader, Piece
from headrace.service.protocol.adapter import LoadedAdapter
from headrace.service.protocol.sampling import Sampling
from headrace.text.tokenizer import Tokenizer

Outcome = Literal["stop", "tool_calls", "length", "abort"]

_NO_PLAN: Final = AnswerPlan()
# These are shared by all waiting choices, and never changed.
_NO_TOKENS: Final[list[int]] = []
_NO_SCORES: Final[list[TokenLogprob]] = []


class WindowReport(Struct, frozen=True, gc=False):
    """What one window of a document gave."""

    first_page: int
    last_page: int
    text: str
    prompt_tokens: int
    completion_tokens: int
    finish_reason: Outcome


class Sample:
    """Output gathers here until it is read, so a slow reader holds up nobody."""

    __slots__ = (
        "__weakref__", "_has_calls", "_logprobs", "_reader", "_restored", "_taken", "accepted", "adapter", "bootstrap",
        "cached_tokens", "completion_tokens", "dp_rank", "embedding", "ending", "first_token_at", "index",
        "last_output_at", "last_token_at", "link", "num_retractions", "output_ids", "parents", "plan", "prompt_index",
        "prompt_logprobs", "reasoning_tokens", "request", "rid", "sample_index", "sampling", "weight_version",
        "windows", "withheld",
    )  # fmt: skip

    def __init__(self, index: int, rid: str, parents: tuple[str, ...], sampling: Sampling, weight_version: str) -> None:
        self.index = index
        self.rid = rid
        self.parents = parents
        self.sampling = sampling
        self.prompt_index, self.sample_index = divmod(index, sampling.n)
        self.request: GenerateReq | None = None  # until it is sent, and for good if it is aborted before that
        self.adapter: LoadedAdapter | None = None
        self.dp_rank: int | None = None  # None on a server with one replica, and until a replica is chosen
        self.bootstrap: Bootstrap | None = None
        self.link: ChainLink | None = None  # if it is a window of a document
        self.windows: list[WindowReport] | None = None  # if it is a whole document
        self.plan = _NO_PLAN
        self.accepted = False
        self.output_ids = _NO_TOKENS
        self.completion_tokens = 0
        self.reasoning_tokens = 0  # of those that have been read
        self.cached_tokens = 0
        self._restored: RestoredPrefix | None = None
        self.num_retractions = 0
        self.weight_version = weight_version
        self.prompt_logprobs = _NO_SCORES
        self.embedding = b""
        self.withheld: FinishInfo | None = None
        self.ending: FinishInfo | None = None
        self.first_token_at = 0.0
        self.last_token_at = 0.0
        self.last_output_at = 0.0
        self._logprobs = _NO_SCORES
        self._reader: AnswerReader | None = None
        self._has_calls = False
        self._taken: int | None = None  # tokens read so far; None before the first read

    @property
    def prompt_ids(self) -> list[int]:
        return self.request.prompt if self.request else []

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids)

    @property
    def cached_by_tier(self) -> dict[str, int]:
        if self._restored is None:
            return {"device": self.cached_tokens}
        return {"device": self.cached_tokens - self._restored.tokens, self._restored.tier: self._restored.tokens}

    @property
    def scores_per_token(self) -> int:
        options = self.request.logprobs if self.request else None
        return 0 if options is None else 1 + options.top + len(options.token_ids)

    @property
    def failure(self) -> RequestError | None:
        """The error that ended it. An abort that someone asked for is none."""
        reason = self.ending.reason if self.ending else None
        if not isinstance(reason, Aborted) or reason.status is None:
            return None
        if reason.status == 400:
            error = ConstraintError if reason.by_constraint else InvalidRequestError
            return error(reason.message, self.plan.grammar.kind if self.plan.grammar else None)
        return RequestError(reason.message, reason.status)

    @property
    def outcome(self) -> Outcome | None:
        """How a chat ended, once its ending has been read. One that was cut short says so, even after whole calls."""
        if self.ending is None:
            return None
        if isinstance(self.ending.reason, Aborted):
            return "abort"
        if isinstance(self.ending.reason, ReachedLength):
            return "length"
        return "tool_calls" if self._has_calls else "stop"

    def hold(self, adapter: LoadedAdapter | None) -> None:
        """Keep `adapter` loaded for this choice, and let go of the one before."""
        if self.adapter:
            self.adapter.leave(self)
        if adapter:
            adapter.enter(self)
        self.adapter = adapter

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
        self.ending, self.embedding = output.ending, output.embedding
        ending = self.ending or self.withheld
        self.weight_version = ending.weight_spans[-1].version if ending else output.weight_version
        if output.logprobs:
            self._logprobs = self._logprobs or []
            self._logprobs += output.logprobs
        if output.prompt_logprobs:
            self.prompt_logprobs = self.prompt_logprobs + output.prompt_logprobs

    def take(self, tokenizer: Tokenizer) -> "Delta":
        start, self._taken = self._taken, self.completion_tokens
        tokens = self.output_ids[start:]
        return Delta(self, start is None, *self._read(tokenizer, tokens), tokens, self._logprobs[start:])

    def preview(self, tokenizer: Tokenizer) -> "Delta":
        """The whole of a withheld answer, as it will read once it is released."""
        released = copy(self)
        released.ending, released._reader, released._taken = self.withheld, None, None
        return released.take(tokenizer)

    def _read(self, tokenizer: Tokenizer, tokens: list[int]) -> tuple[str, list[Piece]]:
        stop = self.request.stop if self.request else self.sampling.stop
        reader = self._reader or AnswerReader(tokenizer, self.prompt_ids, stop, self.sampling.trim_stop, self.plan)
        self._reader = None if self.ending else reader
        # An answer that reached its stop is cut there, even if it was then aborted while withheld.
        read = reader.read(tokens, (self.withheld or self.ending).reason if self.ending else None)
        self.reasoning_tokens, self._has_calls = reader.reasoning_tokens, reader.has_calls
        return read


class Delta(Struct, gc=False):
    """What a choice has gained since the last read. `choice` moves on at the reader's next `await`."""

    choice: Sample
    first: bool
    text: str
    pieces: list[Piece]  # of the text, as a chat shows it
    tokens: list[int]
    logprobs: list[TokenLogprob]

    @property
    def effort(self) -> int:
        """Roughly the microseconds that it takes to word."""
        choice = self.choice
        prompt = len(choice.prompt_ids) // 16 + len(choice.prompt_logprobs) * choice.scores_per_token
        return 10 + len(self.logprobs) * choice.scores_per_token + (prompt if self.first else 0)
