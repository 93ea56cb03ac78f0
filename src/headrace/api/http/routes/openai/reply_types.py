"""The types of chat and completion replies. Replies are plain dicts, so these types cost nothing while serving."""

from typing import Literal, NotRequired, TypedDict

from headrace.api.http.routes.openai.errors import OpenAIErrorDetail
from headrace.service.protocol.generate_response import MetaInfo, PageGroupOutput, RequestTimings, WeightVersions


class CachedTokens(TypedDict):
    cached_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens
    reasoning_tokens: int


class _Choice(TypedDict):
    index: int
    finish_reason: Literal["stop", "tool_calls", "function_call", "length", "abort"] | None
    matched_stop: int | str | None
    error: NotRequired[OpenAIErrorDetail]  # how this sample, one of several, violates its schema
    timings: NotRequired[RequestTimings]
    windows: NotRequired[list[PageGroupOutput]]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class _Envelope(TypedDict):
    id: str
    created: int
    model: str


class _FullEnvelope(_Envelope):
    usage: CompletionUsage
    metadata: WeightVersions


class _ChunkEnvelope(_Envelope):
    usage: NotRequired[CompletionUsage | None]
    metadata: NotRequired[WeightVersions]


class ChatTopLogprob(TypedDict):
    token: str
    logprob: float | None  # null for minus infinity
    bytes: list[int]


class ChatTokenLogprob(ChatTopLogprob):
    top_logprobs: list[ChatTopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChatTokenLogprob]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ChatToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class CalledFunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ChatToolCallDelta(TypedDict):
    """A call's first delta has its id, type and name. The later ones have only more of its arguments."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunctionDelta


class CalledCustomTool(TypedDict):
    name: str
    input: str


class ChatCustomCall(TypedDict):
    id: str
    type: Literal["custom"]
    custom: CalledCustomTool


class ChatCustomCallDelta(ChatCustomCall):
    index: int


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None
    tool_calls: list[ChatToolCall | ChatCustomCall] | None
    function_call: NotRequired[CalledFunction]


class ChatDelta(TypedDict, total=False):
    role: Literal["assistant"]
    reasoning_content: str
    tool_calls: list[ChatToolCallDelta | ChatCustomCallDelta]
    function_call: CalledFunctionDelta
    content: str


class ChatContent(TypedDict):
    message: ChatMessage
    logprobs: ChatLogprobs | None
    meta_info: NotRequired[MetaInfo]


class ChatChunkContent(TypedDict):
    delta: ChatDelta
    logprobs: ChatLogprobs | None


class ChatChoice(_Choice, ChatContent):
    pass


class ChatChunkChoice(_Choice, ChatChunkContent):
    pass


class ChatCompletion(_FullEnvelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatCompletionChunk(_ChunkEnvelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class CompletionLogprobs(TypedDict):
    """One item for each token. With `echo`, the first prompt token has null logprobs."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionContent(TypedDict):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionChoice(_Choice, CompletionContent):
    pass


class Completion(_FullEnvelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class CompletionChunk(_ChunkEnvelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
