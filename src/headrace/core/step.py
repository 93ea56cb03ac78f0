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

# Stands for the token that the previous step, which is still in flight, samples for the same batch slot.
PENDING_TOKEN: Final = -1
NO_ANSWER: Final = 2**31 - 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pages_spanned(tokens: int) -> int:
    """Returns the most pages that a run of this many tokens can touch."""
    return pages_for(tokens - 1) + 1


class LogitEdits(Struct, gc=False):
    """The part of sampling that changes from one token to the next."""

    history: list[int]  # what the penalties count: the output so far, or nothing if there are none
    banned: frozenset[int] = frozenset()
    allowed: bytes | None = None  # token t may be sampled if bit t % 8 of byte t // 8 is set


class PromptLogprobsRequest(Struct, gc=False):
    """Asks for prompt logprobs: that of `targets[i]`, from the unedited logits of scheduled token `first + i`."""

    first: int
    targets: list[int]


class DraftToken(Struct, gc=False):
    """A speculative token to verify.

    The token sampled after it is kept only if every draft token so far equals the token sampled at its position.
    """

    token: int
    edits: LogitEdits | None  # for sampling the token after this one


class MaskedPosition(Struct, gc=False):
    """Asks a diffusion model to sample the token *at* scheduled token `index`, from that position's logits."""

    index: int
    edits: LogitEdits | None


class DenoisingStep(Struct, gc=False):
    """The positions that a diffusion model samples in one step. `ScheduledRequest.sampler` is then None."""

    sampler: Sampler
    masked_positions: list[MaskedPosition]  # ordered by index


class ScheduledRequest(Struct, gc=False):
    """One request's part of a step: compute KV for `tokens` from position `start`, then optionally sample."""

    batch_slot: int  # below `max_running_requests`; the request keeps it for as long as `allocation` is unchanged
    allocation: int  # the `KvAllocation`'s serial, never reused; the pages of computed tokens change only with it
    start: int
    tokens: list[int]
    page_tables: tuple[list[int], ...]  # one per cache group; borrowed, so valid only during `launch`
    sampler: Sampler | None  # samples the token after the last one; None samples nothing
    logprobs: LogprobOptions | None = None
    edits: LogitEdits | None = None
    prompt_logprobs: PromptLogprobsRequest | None = None
    token_types: tuple[int, ...] = ()  # aligned with `tokens`, unless all are 0
    adapter: int = 0  # as in `GenerateReq`
    draft_tokens: Sequence[DraftToken] = ()  # follow `tokens`
    # all of the request's items; `tokens` and `prompt_logprobs` have their pseudo-tokens
    mm_items: Sequence[MultiModalItem] = ()
    denoising: DenoisingStep | None = None
    answer_start: int = NO_ANSWER  # the prompt's length, for a model with an answer window
    long_rope: bool = False  # whether the whole sequence uses longrope's long factors


class DraftSlots(Struct, gc=False):
    """A decoding request that has KV slots for draft tokens. All fields are borrowed, and valid only in `launch`."""

    scheduled_req: ScheduledRequest
    max_draft_tokens: int  # the maximum number of draft tokens
    spec: GenerateReq
    tokens: list[int]  # the prompt and the output
    constraint: Constraint | None  # a drafter that advances it must roll it back
    scope: Hashable  # requests share prefixes only where this is equal; a flush, an update or a sleep changes it


class StepPlan(Struct):
    """The batch of one step, like vLLM's `SchedulerOutput`.

    A scheduled request may read pages that an earlier one in the same plan writes.
    """

    scheduled_reqs: list[ScheduledRequest]
    weight_version: str
    draft_slots: Sequence[DraftSlots] = ()  # for speculative decoding
    draft_token_budget: int = 0  # how many draft tokens the step can hold in all
    # The vision encoder inputs that the next prefill chunk waits for. `scheduled_reqs` may then be empty.
    encoder_inputs: Sequence[MultiModalItem] = ()
    group_inputs: dict[int, BufferedDecodes] = {}  # by cache group, for those that need more than page tables

    @property
    def is_empty(self) -> bool:
        return not (self.scheduled_reqs or self.encoder_inputs)


class StepResult(Struct):
    """What a step produced. The dicts are sparse, and keyed by the index in `StepPlan.scheduled_reqs`."""

    # For each request: its sampled token and one more for each accepted draft token, or one for each masked position.
    tokens: list[list[int]]
    logprobs: dict[int, list[TokenLogprob]] = {}  # aligned with `tokens`
    prompt_logprobs: dict[int, list[TokenLogprob]] = {}  # aligned with `PromptLogprobsRequest.targets`
    errors: dict[int, str] = {}  # an error fails only that request
    embeddings: dict[int, bytes] = {}  # float32, pooled over the input up to the end of this chunk
    group_outputs: Mapping[int, BufferMisses] = {}  # by cache group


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
