"""A live request, as the scheduler keeps it."""

from collections.abc import Callable
from typing import Any, Final

from msgspec import Struct

from headrace.core.constraint import Constraint
from headrace.core.kv_allocation import KvAllocation, Namespace
from headrace.core.list_kind import ListKind
from headrace.core.messages import (
    DraftCounts,
    FinishInfo,
    FinishReason,
    GenerateReq,
    RestoredPrefix,
    TransferStats,
    WeightSpan,
)
from headrace.core.multimodal import with_pseudo_tokens
from headrace.core.page_hashes import PageHashes
from headrace.core.sampling import StopMatcher, TokenLogprob
from headrace.core.timeline import Timeline


class FairnessTurn(Struct, gc=False):
    """A run of one API call's requests that stay together in the waiting queue.

    The queue is a round robin among API calls, and each round has one turn of each call. See `scheduler/fairness.py`.
    """

    round: int
    is_repeat: bool  # whether the same API call has had a turn before
    size: int = 1  # the number of requests that share this turn so far


_NO_TURN: Final = FairnessTurn(0, False)
# A shared empty stand-in for a request's output lists, so that a waiting request stays small. `unshare_tokens` replaces
# it with real lists at the first admission.
_NOT_YET: Final[Any] = ()


class Request:
    """The scheduler's state for one sample of one prompt.

    `computed` (vLLM's `num_computed_tokens`) counts the tokens whose KV is final. In-flight steps are writing the KV
    from there up to `scheduled`. A step spends its token budget on the gap between `scheduled` and `len(tokens)`.
    Prefill, decode and the recomputation after a retraction differ only in how wide that gap is.
    """

    __slots__ = (
        "_hashes",
        "admitted_at",
        "allocation",
        "allowed",
        "arrived_at",
        "ask_for_mask",
        "awaits_mask",
        "cached_tokens",
        "cancel_wait",
        "computed",
        "constraint",
        "drafts",
        "edits_logits",
        "embedding",
        "fairness_turn",
        "first_token_at",
        "has_slow_masks",
        "logprobs",
        "matched_tokens",
        "max_length",
        "max_shared_tokens",
        "namespace",
        "needs_last_token",
        "next_report",
        "num_retractions",
        "owner",
        "params",
        "pending_finish",
        "prefill_spans",
        "prompt_length",
        "prompt_logprobs",
        "reported",
        "restored",
        "scheduled",
        "serial",
        "stop_matcher",
        "timeline",
        "tokens",
        "tokens_at_join",
        "transferred",
        "version",
        "version_starts",
        "withheld",
    )  # fmt: skip

    def __init__(
        self,
        params: GenerateReq,
        arrived_at: float,
        stop_matcher: StopMatcher | None = None,
        prompt: list[int] | None = None,
    ) -> None:
        """Creates a request that is in no list yet.

        To save memory, the samples of one prompt share one token list while they wait. For every sample but the first,
        pass the previous sample's `tokens` as `prompt`.
        """
        self.params = params
        self.serial = params.serial
        self.owner: ListKind | None = None  # the list that the request is in
        self.tokens_at_join = 0  # the tokens that the request added to that list's count when it joined
        self.timeline = Timeline()
        self.fairness_turn = _NO_TURN  # `Intake` sets this on arrival.

        # The prompt, then the committed output. Until `unshare_tokens`, the samples of one prompt share this list.
        self.tokens = prompt or (
            with_pseudo_tokens(params.prompt, params.mm_items) if params.mm_items else params.prompt
        )
        self._hashes: PageHashes | None = None
        self.prompt_length = len(params.prompt)
        self.max_length = self.prompt_length + params.stop.max_new_tokens
        self.max_shared_tokens = self.max_length  # KV from this position on stays out of the prefix cache
        self.namespace: Namespace = params.cache_namespace
        self.allocation: KvAllocation | None = None
        self.computed = 0
        self.scheduled = 0

        self.stop_matcher = stop_matcher
        self.constraint: Constraint | None = None
        self.allowed: bytes | None = None  # the constraint's mask for the next token
        self.ask_for_mask: Callable[[Request], None] | None = None  # a hook that has another thread compute `allowed`
        self.awaits_mask = False  # whether that thread is computing `allowed`; only it may then touch `constraint`
        # How the request ends, if its last token met a stop condition and finished a value that awaits its check.
        self.pending_finish: FinishReason | None = None
        self.has_slow_masks = False  # whether its latest mask took a long time to compute
        # Whether the tokens that may be sampled depend on the previous token, as under a grammar or an n-gram ban. The
        # request's next step then cannot be planned while the step that samples that token is in flight.
        self.needs_last_token = bool(params.grammar or params.sampler.ngram_ban)
        self.edits_logits = bool(params.sampler.penalizes or params.stop.min_new_tokens or self.needs_last_token)
        # A hook that cancels the work outside the scheduler that the request waits for, such as compiling its grammar.
        self.cancel_wait: Callable[[], object] | None = None

        self.version: str | None = None  # the weight version that generated the latest token
        # Each weight version, with the index of its first output token.
        self.version_starts: list[tuple[str, int]] = _NOT_YET
        # The weight versions of the prompt's KV, as of the latest prefill.
        self.prefill_spans: list[WeightSpan] | None = None
        self.logprobs: list[TokenLogprob] = _NOT_YET  # the output logprobs that have not been reported yet
        self.prompt_logprobs: list[TokenLogprob] = _NOT_YET
        self.embedding = b""
        self.reported = self.prompt_length  # the tokens before this position have been sent to the client
        self.next_report = self.prompt_length + 1  # the value of `len(tokens)` at which the next output is due
        self.withheld: FinishInfo | None = None  # the finish info, while the final output is held back

        self.cached_tokens = 0  # the length of the prefix cache hit at the first admission
        self.matched_tokens = 0  # the prefix whose KV was cached then, whether or not the hit could reach its end
        self.restored: RestoredPrefix | None = None
        self.num_retractions = 0
        self.drafts: DraftCounts | None = None
        self.transferred: TransferStats | None = None
        self.arrived_at = arrived_at
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None

    def unshare_tokens(self) -> None:
        """Gives the request lists of its own to append output to. Called on its first admission."""
        self.tokens = list(self.tokens)
        self._hashes = None
        self.version_starts, self.logprobs, self.prompt_logprobs = [], [], []

    @property
    def page_hashes(self) -> PageHashes:
        self._hashes = self._hashes or PageHashes(self.tokens)
        return self._hashes

    @property
    def call(self) -> str:
        """The id that covers every sample of the API call that this request came in."""
        return self.params.parents[0] if self.params.parents else self.params.rid

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def next_prompt_logprob(self) -> int | None:
        """The first position whose logits are still needed for a prompt logprob, or None."""
        options = self.params.logprobs
        if options is None or options.prompt_start is None:
            return None
        position = options.prompt_start + len(self.prompt_logprobs)
        return position if position < self.prompt_length - 1 else None
