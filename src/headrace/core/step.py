"""The interface between the scheduler and a model runner: the plan of a step, and its result."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Final, Protocol

from msgspec import Struct

from headrace.core.cache_group import BufferedDecodes, BufferMisses
from headrace.core.constraint import Constraint
from headrace.core.messages import GenerateReq
from headrace.core.multimodal import MultiModalItem
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob

PAGE_TOKENS: Final = 16

# A placeholder for an input token that is not known yet, because the previous step is still in flight and will sample
# it. The runner replaces the placeholder with the token that the previous step sampled for the same batch slot.
PENDING_TOKEN: Final = -1
# The `answer_start` of a model without an answer window (see `CacheKind`). It lies beyond every position, so every
# token counts as part of the prompt.
NO_ANSWER: Final = 2**31 - 1


def pages_for(tokens: int) -> int:
    """Returns how many KV pages hold this many tokens.

    The rounding is written out, because this runs too often to pay for a call of `ceil_div`.
    """
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def pages_spanned(tokens: int) -> int:
    """Returns the most KV pages that this many consecutive tokens can touch, if they may start anywhere in a page."""
    return pages_for(tokens - 1) + 1


class LogitEdits(Struct, gc=False):
    """The part of sampling that changes from one token to the next."""

    history: list[int]  # the output so far, for the penalties to count; empty if there are no penalties
    banned: frozenset[int] = frozenset()
    allowed: bytes | None = None  # the grammar's mask: token t may be sampled if bit t % 8 of byte t // 8 is set


class PromptLogprobsRequest(Struct, gc=False):
    """Asks for the logprobs of prompt tokens.

    The logprob of `targets[i]` is read from the logits that `ScheduledRequest.tokens[first + i]` produces, with no
    `LogitEdits` applied.
    """

    first: int
    targets: list[int]


class DraftToken(Struct, gc=False):
    """A speculative token to verify.

    The model also samples a token at the position after the draft token. That sampled token is kept only if this draft
    token, and every draft token before it, equals the token that the model sampled for the same position.
    """

    token: int
    edits: LogitEdits | None  # the edits for sampling the token after this one


class MaskedPosition(Struct, gc=False):
    """Asks a diffusion model to sample the token *at* scheduled token `index`, from that position's logits."""

    index: int
    edits: LogitEdits | None


class DenoisingStep(Struct, gc=False):
    """The positions that a diffusion model samples in one step. `ScheduledRequest.sampler` is then None."""

    sampler: Sampler
    masked_positions: list[MaskedPosition]  # ordered by index


class StateUpdate(Struct, frozen=True, gc=False):
    """What a step does with a request's recurrent state, beyond advancing it in place.

    The *live state* is in the slot that is the only entry of the recurrent group's page table. It starts from zeros at
    position 0, and never includes the step's draft tokens.
    """

    source: int | None = None  # the slot to start from instead of the live state, such as a checkpoint's
    num_replayed: int = 0  # how many of the previous step's draft tokens were accepted, and so are applied first
    checkpoints: Sequence[tuple[int, int]] = ()  # ascending positions, each with a slot that receives the state there


class ScheduledRequest(Struct, gc=False):
    """One request's part of a step: compute KV for `tokens` from position `start`, then optionally sample."""

    batch_slot: int  # the request's batch slot, below `max_running_requests`; it changes only with `allocation`
    # The unique serial of the request's `KvAllocation`. While the serial stays the same from step to step, the tokens
    # that are already computed stay in the same KV pages.
    allocation: int
    start: int
    tokens: list[int]
    page_tables: tuple[list[int], ...]  # each cache group's page table, which is valid only during `launch`
    sampler: Sampler | None  # the sampler for the token after the last of `tokens`, or None to sample nothing
    logprobs: LogprobOptions | None = None
    edits: LogitEdits | None = None
    prompt_logprobs: PromptLogprobsRequest | None = None
    token_types: tuple[int, ...] = ()  # the token type id of each of `tokens`, or empty if all are 0
    adapter: int = 0  # the slot of the request's LoRA adapter, or 0 for none
    draft_tokens: Sequence[DraftToken] = ()  # the draft tokens to verify, which follow `tokens`
    # All of the request's multimodal items. In `tokens` and `prompt_logprobs`, each position of an item holds the
    # item's pseudo-token (see `core/multimodal.py`).
    mm_items: Sequence[MultiModalItem] = ()
    denoising: DenoisingStep | None = None
    answer_start: int = NO_ANSWER  # the prompt's length, for a model with an answer window
    long_rope: bool = False  # whether the whole sequence uses longrope's long factors
    state_update: StateUpdate | None = None


class DraftRequest(Struct, gc=False):
    """A decoding request that has spare KV slots, so that a drafter may propose draft tokens for it.

    The fields refer to the scheduler's own objects, so they are valid only during `launch`.
    """

    scheduled_req: ScheduledRequest
    max_draft_tokens: int
    params: GenerateReq
    tokens: list[int]  # the prompt and the output
    constraint: Constraint | None  # the request's grammar matcher; a drafter that advances it must roll it back
    # Two requests may share a prefix only if their scopes are equal. A cache flush, a weight update or a release of
    # memory changes every scope.
    scope: Hashable


class StepPlan(Struct):
    """The batch of one step, like vLLM's `SchedulerOutput`.

    A scheduled request may read pages that an earlier one in the same plan writes.
    """

    scheduled_reqs: list[ScheduledRequest]
    weight_version: str
    draft_reqs: Sequence[DraftRequest] = ()  # the requests that may get draft tokens, under speculative decoding
    draft_token_budget: int = 0  # how many draft tokens the step can hold in all
    # The vision encoder inputs that the next prefill chunk waits for. `scheduled_reqs` may then be empty.
    encoder_inputs: Sequence[MultiModalItem] = ()
    # Extra inputs by cache group, for groups that need more than page tables.
    group_inputs: dict[int, BufferedDecodes] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.scheduled_reqs or self.encoder_inputs)


class StepResult(Struct):
    """What a step produced. The dicts are sparse, and keyed by the index in `StepPlan.scheduled_reqs`."""

    # The new tokens of each request. These are one sampled token, plus one more for each accepted draft token. A
    # diffusion model instead gives one token for each masked position.
    tokens: list[list[int]]
    logprobs: dict[int, list[TokenLogprob]] = {}  # the logprobs of each of `tokens`
    prompt_logprobs: dict[int, list[TokenLogprob]] = {}  # the logprobs of `PromptLogprobsRequest.targets`
    errors: dict[int, str] = {}  # error messages, each of which fails only its own request
    embeddings: dict[int, bytes] = {}  # float32 vectors, pooled over the input up to the end of this chunk
    group_outputs: Mapping[int, BufferMisses] = {}  # extra outputs, keyed by cache group and not by request


class LaunchedStep(Protocol):
    def result(self) -> StepResult:
        """Block until the step is done."""


class FinishedStep(Struct):
    """A `LaunchedStep` that was already complete when `launch` returned."""

    outcome: StepResult

    def result(self) -> StepResult:
        return self.outcome


class StepRunner(Protocol):
    """Runs plans in launch order. `launch` and `result` may both raise, which fails that step's requests."""

    @property
    def max_in_flight(self) -> int:
        """How many steps may be launched and not yet collected. Above 1, plans hold `PENDING_TOKEN`."""

    def launch(self, plan: StepPlan) -> LaunchedStep: ...
