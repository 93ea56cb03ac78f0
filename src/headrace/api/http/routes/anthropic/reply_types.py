"""The types of the Messages API's replies and stream events."""

from typing import Any, Literal, NotRequired, TypedDict

from headrace.api.http.routes.anthropic.errors import AnthropicError
from headrace.service.protocol.generate_response import WeightVersions

StopReason = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded", "pause_turn"
]


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any  # the arguments, as the model wrote their JSON


ContentBlock = ThinkingBlock | TextBlock | ToolUseBlock


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    """The three input counts add up to the prompt's length."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: NotRequired[ThinkingTokens]


class MessageStop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AssistantMessage(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage
    metadata: NotRequired[WeightVersions]  # once the message has finished


class ThinkingDelta(TypedDict):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(TypedDict):
    type: Literal["signature_delta"]
    signature: str


class TextDelta(TypedDict):
    type: Literal["text_delta"]
    text: str


class InputJsonDelta(TypedDict):
    type: Literal["input_json_delta"]
    partial_json: str


BlockDelta = ThinkingDelta | SignatureDelta | TextDelta | InputJsonDelta


class MessageStartEvent(TypedDict):
    type: Literal["message_start"]
    message: AssistantMessage


class BlockStartEvent(TypedDict):
    type: Literal["content_block_start"]
    index: int
    content_block: ContentBlock


class BlockDeltaEvent(TypedDict):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockDelta


class BlockStopEvent(TypedDict):
    type: Literal["content_block_stop"]
    index: int
    incomplete: NotRequired[bool]  # true for a call that was cut short or is malformed


class MessageDeltaEvent(TypedDict):
    type: Literal["message_delta"]
    delta: MessageStop
    usage: MessageUsage
    metadata: WeightVersions


class MessageStopEvent(TypedDict):
    type: Literal["message_stop"]


MessageEvent = (
    MessageStartEvent
    | BlockStartEvent
    | BlockDeltaEvent
    | BlockStopEvent
    | MessageDeltaEvent
    | MessageStopEvent
    | AnthropicError
)
