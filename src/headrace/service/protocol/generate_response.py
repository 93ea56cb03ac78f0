"""The types of `/generate`'s replies. Replies are plain dicts, so these types cost nothing while serving."""

from typing import Literal, NotRequired, Required, TypedDict

# A logprob, its token id and, if requested, the token's text. The logprob is null for the first prompt position, and
# where it is minus infinity.
LogprobEntry = tuple[float | None, int, str | None]


class StopFinish(TypedDict):
    type: Literal["stop"]
    matched: int | str  # a token id, or a stop string or pattern


class LengthFinish(TypedDict):
    type: Literal["length"]
    length: int
    ignored_stop: None


class AbortFinish(TypedDict):
    type: Literal["abort"]
    message: str
    status_code: int | None
    err_type: None


class RequestTimings(TypedDict):
    """Seconds in the engine: until first admission, from there to the first token, and after the first token."""

    queue: float
    prefill: float
    decode: float


class WeightVersionSpan(TypedDict):
    """The weights labelled `version` computed the tokens from `start` up to, but not including, `end`."""

    version: str
    start: int
    end: int


class WeightVersions(TypedDict):
    """Which weights computed a sample. The spans come once it has finished."""

    weight_version: str
    weight_versions: NotRequired[list[WeightVersionSpan]]
    prefill_weight_versions: NotRequired[list[WeightVersionSpan]]


class PageGroupOutput(TypedDict):
    """The output for one group of a document's pages."""

    first_page: int
    last_page: int
    text: str
    prompt_tokens: int
    completion_tokens: int
    finish_reason: Literal["stop", "tool_calls", "length", "abort"]


class MetaInfo(WeightVersions, total=False):
    id: Required[str]
    finish_reason: Required[StopFinish | LengthFinish | AbortFinish | None]
    prompt_tokens: Required[int]
    completion_tokens: Required[int]
    cached_tokens: Required[int]
    cached_tokens_details: Required[dict[str, int] | None]  # by the cache level that held them
    reasoning_tokens: Required[int]
    num_retractions: Required[int]
    dp_rank: Required[int | None]

    # With `return_logprob`.
    input_token_logprobs: list[LogprobEntry]
    input_top_logprobs: list[list[LogprobEntry] | None]
    input_token_ids_logprobs: list[list[LogprobEntry] | None]
    output_token_logprobs: list[LogprobEntry]
    output_top_logprobs: list[list[LogprobEntry]]
    output_token_ids_logprobs: list[list[LogprobEntry]]
    output_token_logprobs_length: int

    # Once the sample has finished.
    e2e_latency: float
    timings: RequestTimings
    windows: list[PageGroupOutput]
    recomputed_tokens: int  # the prompt tokens that matched the cache but had to be computed again, if there were any

    # Once the sample has finished, with speculative decoding.
    spec_accept_length: float
    spec_accept_rate: float
    spec_verify_ct: int
    spec_num_correct_drafts: int
    spec_num_proposed_drafts: int


class GenerateResponse(TypedDict):
    """One sample's reply, or one frame of a stream."""

    text: NotRequired[str]  # absent on a server without a tokenizer
    output_ids: list[int]
    meta_info: MetaInfo
    prompt_token_ids: NotRequired[list[int]]
    index: NotRequired[int]  # in a stream of several samples


class RejectionInfo(TypedDict):
    finish_reason: AbortFinish


class RejectionFrame(TypedDict):
    """The only frame of a stream whose request was rejected after the response headers had been sent."""

    text: str
    output_ids: list[int]
    meta_info: RejectionInfo
