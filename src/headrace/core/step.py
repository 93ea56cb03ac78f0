"""The boundary between the scheduler and a runner: a plan goes out, a result comes back."""

from collections.abc import Hashable, Sequence
from typing import Final, Protocol

from msgspec import Struct

from headrace.core.constraint import Constraint
from headrace.core.messages import GenerateReq
from headrace.core.multimodal import MultiModalItem
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob

PAGE_TOKENS: Final = 16

# Stands for the token that the same row draws in the step before, while that step is in flight.
PENDING_TOKEN: Final = -1
NO_ANSWER: Final = 2**31 - 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class LogitEdits(Struct, gc=False):
    """The part of sampling that changes from one token to the next."""

    history: list[int]  # what the penalties count: the output so far, or nothing if there are none
    banned: frozenset[int] = frozenset()
    allowed: bytes | None = None  # token t may be drawn if bit t % 8 of byte t // 8 is set


class PromptScoring(Struct, gc=False):
    """Prompt logprobs: the logits of the segment's token `first + i` score `targets[i]`, unedited."""

    first: int
    targets: list[int]


class DraftToken(Struct, gc=False):
    """A token to compute on trust. The draw after it counts only if every guess so far equals the draw before it."""

    token: int
    edits: LogitEdits | None  # for the draw after it


class MaskedPosition(Struct, gc=False):
    """Draw the token *at* the segment's token `index`, from that one's logits."""

    index: int
    edits: LogitEdits | None


class DenoisingStep(Struct, gc=False):
    """A diffusion model's draws, for a segment that has no sampler of its own."""

    sampler: Sampler
    masked_positions: list[MaskedPosition]  # by rising index


class ScheduledRequest(Struct, gc=False):
    """One request's share of a step: compute KV for `tokens` from position `start`, then maybe draw."""

    batch_slot: int  # below `max_running_requests`, and the request's own for as long as `allocation` is
    allocation: int  # never reused; while it is unchanged, so are the pages that hold computed tokens
    start: int
    tokens: list[int]
    page_tables: tuple[list[int], ...]  # one per layer group; borrowed, so valid only during `launch`
    sampler: Sampler | None  # draws the token that follows the last one
    logprobs: LogprobOptions | None = None
    edits: LogitEdits | None = None
    scoring: PromptScoring | None = None
    token_types: tuple[int, ...] = ()  # aligned with `tokens`, unless all are 0
    adapter: int = 0  # as in `GenerateReq`
    draft_tokens: Sequence[DraftToken] = ()  # follow `tokens`
    mm_items: Sequence[MultiModalItem] = ()  # all of its request's; `tokens` and `scoring` have their pseudo-tokens
    filling: DenoisingStep | None = None
    answer_start: int = NO_ANSWER  # its prompt's length, for a model with an `answer_window`
    long_rope: bool = False  # its whole text takes longrope's long factors


class DraftSlots(Struct, gc=False):
    """A decoder whose pages have room for guesses. All of it is borrowed, so valid only during `launch`."""

    scheduled_req: ScheduledRequest
    room: int
    spec: GenerateReq
    tokens: list[int]  # the prompt and the output
    constraint: Constraint | None  # to be left where it was found
    scope: Hashable  # requests share prefixes only where this is equal; a flush, an update or a sleep changes it


class StepPlan(Struct):
    """A segment may read pages that an earlier segment of the same plan writes."""

    scheduled_reqs: list[ScheduledRequest]
    weight_version: str
    draft_slots: Sequence[DraftSlots] = ()  # for a runner that speculates
    spare_tokens: int = 0  # how many guesses the step can hold in all
    encode: Sequence[MultiModalItem] = ()  # what the next chunk of a prompt waits for; there may then be no segment
    buffered: int = 0  # so many first segments have one token, and a buffer in the device pool in place of their text

    @property
    def is_empty(self) -> bool:
        return not (self.scheduled_reqs or self.encode)


class StepResult(Struct):
    """What a step produced. The dicts are sparse, keyed by the segment's index in the plan."""

    tokens: list[list[int]]  # for each segment: one for its draw and each guess that held, or one for each blank
    logprobs: dict[int, list[TokenLogprob]] = {}  # aligned with `tokens`
    prompt_logprobs: dict[int, list[TokenLogprob]] = {}  # aligned with `PromptScoring.targets`
    errors: dict[int, str] = {}  # fails that request alone
    embeddings: dict[int, bytes] = {}  # float32, of the input as far as the segment goes
    misses: int = 0  # keys that were fetched into buffers, over all layers


class LaunchedStep(Protocol):
    def result(self) -> StepResult:
        """Block until the step is done."""


class FinishedStep(Struct):
    """A `LaunchedStep` that had ended when its launch returned."""

    outcome: StepResult

    def result(self) -> StepResult:
        return self.outcome


class StepRunner(Protocol):
    """Runs plans in the order of their launch. Either call may raise, which fails that step's requests."""

    @property
    def max_in_flight(self) -> int:
        """How many steps may be launched and not yet collected. Above 1, plans hold `PENDING_TOKEN`."""

    def launch(self, plan: StepPlan) -> LaunchedStep: ...
