"""The types of the Responses API's replies and stream events."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from headrace.api.http.routes.openai.reply_types import ReasoningTokens
from headrace.service.protocol.generate_response import WeightVersionSpan


class ReasoningTextPart(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputTextPart(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]  # always empty
    logprobs: list[Any]  # always empty


class _Item(TypedDict):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[Any]  # always empty
    content: list[ReasoningTextPart]
    encrypted_content: NotRequired[str]  # if the request's `include` asks for it


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputTextPart]


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    namespace: NotRequired[str]


class CustomToolCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str
    namespace: NotRequired[str]


class ToolSearchCallItem(_Item):
    type: Literal["tool_search_call"]
    call_id: str
    execution: Literal["client"]
    arguments: dict[str, Any]


_Count = Annotated[int, Meta(ge=0)]


class ShellCommand(TypedDict):
    command: list[str]
    working_directory: NotRequired[str | None]
    timeout_ms: NotRequired[_Count | None]


class LocalShellAction(ShellCommand):
    type: Literal["exec"]
    env: dict[str, str]  # always empty


class LocalShellCallItem(_Item):
    type: Literal["local_shell_call"]
    call_id: str
    action: LocalShellAction


class ShellAction(TypedDict):
    commands: list[str]
    timeout_ms: NotRequired[_Count | None]
    max_output_length: NotRequired[_Count | None]


class ShellCallItem(_Item):
    type: Literal["shell_call"]
    call_id: str
    action: ShellAction


class FileChange(TypedDict):
    type: Literal["create_file", "update_file"]
    path: str
    diff: str


class FileDeletion(TypedDict):
    type: Literal["delete_file"]
    path: str


class ApplyPatchCallItem(_Item):
    type: Literal["apply_patch_call"]
    call_id: str
    operation: FileChange | FileDeletion


class CompactionItem(TypedDict):
    id: str
    type: Literal["compaction"]
    encrypted_content: str


OutputItem = (
    ReasoningItem
    | MessageItem
    | FunctionCallItem
    | CustomToolCallItem
    | ToolSearchCallItem
    | LocalShellCallItem
    | ShellCallItem
    | ApplyPatchCallItem
    | CompactionItem
)


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ResponseFailure(TypedDict):
    code: Literal["invalid_prompt", "context_length_exceeded", "server_error"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    model: str
    created_at: int
    completed_at: int | None
    status: Literal["in_progress", "completed", "incomplete", "cancelled", "failed"]
    output: list[OutputItem]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    usage: ResponseUsage | None

    # Once the response has finished.
    weight_version: NotRequired[str]
    weight_versions: NotRequired[list[WeightVersionSpan]]
    prefill_weight_versions: NotRequired[list[WeightVersionSpan]]

    # Echoed from the request.
    instructions: str | None
    previous_response_id: str | None
    store: bool
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    reasoning: dict[str, Any]
    metadata: dict[str, Any]
    background: bool
    text: dict[str, Any]
    truncation: Literal["auto", "disabled"]


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class InputItemList(TypedDict):
    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class CompactedResponse(TypedDict):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[dict[str, Any]]  # the input items that are kept, and then a `CompactionItem`
    usage: ResponseUsage


class _Event(TypedDict):
    sequence_number: int


class ResponseStatusEvent(_Event):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: ResponseObject


class OutputItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _InItemEvent(_Event):
    item_id: str
    output_index: int


class ContentPartEvent(_InItemEvent):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: ReasoningTextPart | OutputTextPart


class TextDeltaEvent(_InItemEvent):
    type: Literal["response.reasoning_text.delta", "response.output_text.delta"]
    content_index: int
    delta: str
    logprobs: NotRequired[list[Any]]  # empty, and only for output text


class TextDoneEvent(_InItemEvent):
    type: Literal["response.reasoning_text.done", "response.output_text.done"]
    content_index: int
    text: str
    logprobs: NotRequired[list[Any]]  # empty, and only for output text


class ArgumentsDeltaEvent(_InItemEvent):
    type: Literal["response.function_call_arguments.delta", "response.custom_tool_call_input.delta"]
    delta: str


class ArgumentsDoneEvent(_InItemEvent):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class InputDoneEvent(_InItemEvent):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


ResponseEvent = (
    ResponseStatusEvent
    | OutputItemEvent
    | ContentPartEvent
    | TextDeltaEvent
    | TextDoneEvent
    | ArgumentsDeltaEvent
    | ArgumentsDoneEvent
    | InputDoneEvent
)
