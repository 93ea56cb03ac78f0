"""`Call`, the protocol-independent form of a request. Every API translates its requests into it."""

from collections.abc import Mapping
from typing import Annotated, Any, Final

from msgspec import Meta, Struct, field

from headrace.core.constraint import InputGrammar
from headrace.core.messages import PauseMode
from headrace.service.protocol.limits import MAX_ID_CHARS, MAX_PATH_CHARS, MAX_SAMPLES

DEFAULT_MAX_TOKENS: Final = 128

REASONING_SWITCHES: Final = ("enable_thinking", "thinking")  # the template variables that turn reasoning on or off


class ToolUse(Struct, frozen=True, kw_only=True):
    required: bool = False
    only: frozenset[str] | None = None  # the functions that may be called; None for all
    parallel: bool = True

    @classmethod
    def forcing(cls, name: str) -> "ToolUse":
        return cls(required=True, only=frozenset([name]), parallel=False)


class Conversation(Struct, frozen=True, kw_only=True):
    """Messages in OpenAI's form, for the chat template to render."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    input_grammars: dict[str, InputGrammar] = {}  # for each custom tool in `tools` that has a grammar, by name
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] | None = None
    ids: list[int] | None = None  # the prompt's token ids, if the client has already applied the chat template
    tool_use: ToolUse = ToolUse()
    think: bool | None = None  # whether the model should reason; None leaves that to the chat template
    separate_reasoning: bool = True

    @property
    def wants_reasoning(self) -> bool:
        """A switch in `template_kwargs` overrides `think`. If neither is set, the model reasons."""
        switches = ((self.template_kwargs or {}).get(name) for name in REASONING_SWITCHES)
        return next((bool(switch) for switch in (*switches, self.think) if switch is not None), True)


Key = Annotated[str, Meta(max_length=MAX_ID_CHARS)]  # a cache key, or the name of an adapter or a session
ModelName = Annotated[str, Meta(max_length=MAX_PATH_CHARS)]
ReasoningEffort = Annotated[str, Meta(max_length=64)]
PerPrompt = Key | Annotated[list[Key | None], Meta(max_length=MAX_SAMPLES)] | None
PromptSource = str | list[int] | Conversation


class LogprobRequest(Struct, frozen=True, kw_only=True):
    enabled: bool = False
    top: int = 0
    token_ids: tuple[int, ...] = ()
    start: int = -1  # the first prompt position to report; -1 reports none
    with_text: bool = False


class Prompt(Struct, frozen=True, kw_only=True, gc=False):
    source: PromptSource
    sampling: Mapping[str, Any]  # the keys of `SamplingParams`, not yet validated; prompts may share one object
    logprobs: LogprobRequest = LogprobRequest()
    cache_salt: str = ""
    extra_key: str = ""
    require_reasoning: bool = False  # whether the output starts in reasoning, whatever the prompt ends with
    add_special_tokens: bool = True  # whether a text `source` gets the tokenizer's special tokens, such as BOS
    truncate_to: int | None = None  # the length to truncate an embedding input to, where -1 means the most that fits
    query: str = ""  # a reranker's query, for which `source` is the document
    instruct: str = ""  # the instruction of a decoder that reranks
    token_types: tuple[int, ...] = ()  # an encoder's token type ids, if `source` is a list of ids
    images: tuple[object, ...] = ()  # each a URL, base64, a file's bytes, a Pillow image or `Patches`
    image_mode: str | None = None  # the same for all prompts of a call
    first_page: int = 0  # the page number of the first image, if the images are pages of a document


_Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]


class ImagesConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """How to tile the request's images, for a model that has several modes."""

    image_mode: Annotated[str, Meta(max_length=64)] | None = None


class DocumentOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Treats the request's images, or its one PDF or TIFF, as a document that is read one window of pages at a time."""

    pages_per_window: _Positive = 1
    max_window_tokens: _Positive | None = None  # the output limit of one window; `max_new_tokens` limits their total
    first_page: _Positive = 1
    last_page: _Positive | None = None
    dpi: Annotated[int, Meta(ge=18, le=600)] = 144  # the resolution at which a PDF is rendered
    separator: Annotated[str, Meta(max_length=256)] = "\n\n"


class SessionParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The session history that a call's prompts continue from."""

    id: Key
    # The id of the finished turn to continue from. The limit is doubled because a sample's id adds a suffix to the
    # client's `rid`.
    rid: Annotated[str, Meta(max_length=2 * MAX_ID_CHARS)] | None = None
    offset: int | None = None
    drop_previous_output: bool | None = None
    replace: bool | None = None
    share_history: bool | None = None  # ignored: every turn's KV is in the prefix cache


class AdapterSelector(Struct, frozen=True, kw_only=True):
    """The fields that can select a LoRA adapter. The first one that names an adapter is used."""

    lora_id: str = ""
    model: str = ""
    lora_path: PerPrompt = None  # an adapter's name, not a path, as in SGLang


class RoutingFields(Struct, kw_only=True):
    """The routing fields that a gateway adds. Every request type that reaches the engine derives from this."""

    # One value, or one for each prompt, or one for each sample.
    bootstrap_host: str | list[str | None] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int | None] | None = None
    disagg_prefill_dp_rank: int | None = None
    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None  # the older name of `routed_dp_rank`


class Call(Struct, frozen=True, kw_only=True):
    """One API request: its prompts and their options.

    The defaults are `/generate`'s, so a chat API must set `default_max_tokens` and `model_defaults`. Errors name the
    fields as `/generate` does.
    """

    prompts: list[Prompt]
    # Whether the prompts came as a list. If so, their ids are `{rid}_0`, `{rid}_1` and so on, even for a list of one.
    batch: bool = False
    # If this call is one part of a larger request (`Service.call_in_parts`), the number of prompts in earlier parts.
    first_index: int = 0
    rid: str | list[str] | None = None
    # An extra parent id, by which the call can be aborted or looked up. The Responses API puts the response's id here,
    # so that it is not the `rid` that `GET /requests` shows.
    secret_id: str | None = None
    stream: bool = False
    # The default of `max_new_tokens`; None allows output up to the context length.
    default_max_tokens: int | None = DEFAULT_MAX_TOKENS
    clip_length: bool = False  # whether even an explicit `max_new_tokens` is clipped to the context length
    model_defaults: bool = False  # whether the checkpoint's generation defaults apply
    priority: int | None = None
    session: SessionParams | None = None
    adapter: AdapterSelector = AdapterSelector()
    routing: RoutingFields = field(default_factory=RoutingFields)
    embed: bool = False  # whether the call asks an embedding model for vectors, in place of text
    document: DocumentOptions | None = None


class PauseOptions(Struct, frozen=True):
    mode: PauseMode = "abort"
