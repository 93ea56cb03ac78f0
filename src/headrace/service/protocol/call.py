"""A call for text, in no protocol's dialect. Every front end translates its requests into one."""

from collections.abc import Mapping
from typing import Annotated, Any, Final

from msgspec import Meta, Struct, field

from headrace.core.messages import PauseMode
from headrace.service.protocol.limits import MAX_ID_CHARS, MAX_PATH_CHARS, MAX_SAMPLES

DEFAULT_MAX_TOKENS: Final = 128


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
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] | None = None
    ids: list[int] | None = None  # the prompt, if the caller has rendered it
    tool_use: ToolUse = ToolUse()
    think: bool | None = None  # None leaves it to the template
    separate_reasoning: bool = True


Key = Annotated[str, Meta(max_length=MAX_ID_CHARS)]  # a cache key, or the name of an adapter or a session
ModelName = Annotated[str, Meta(max_length=MAX_PATH_CHARS)]
Effort = Annotated[str, Meta(max_length=64)]
PerPrompt = Key | Annotated[list[Key | None], Meta(max_length=MAX_SAMPLES)] | None
Source = str | list[int] | Conversation


class LogprobRequest(Struct, frozen=True, kw_only=True):
    enabled: bool = False
    top: int = 0
    token_ids: tuple[int, ...] = ()
    start: int = -1  # the first prompt position to report; -1 reports none
    with_text: bool = False


class Prompt(Struct, frozen=True, kw_only=True, gc=False):
    source: Source
    sampling: Mapping[str, Any]  # `SamplingParams` as the caller gave them; a batch may share one object
    logprobs: LogprobRequest = LogprobRequest()
    cache_salt: str = ""
    extra_key: str = ""
    require_reasoning: bool = False  # the answer thinks from its first token, whatever the prompt ends with
    add_special_tokens: bool = True  # whether a `source` of text gets the tokenizer's markers, such as BOS
    truncate_to: int | None = None  # for an embedding model: cut to this many tokens, or with -1 to the most that fit
    query: str = ""  # for a cross-encoder: the text before `source`, which is then the document
    token_types: tuple[int, ...] = ()  # for an encoder, beside a `source` of ids
    images: tuple[object, ...] = ()  # each a URL, base64, a file's bytes, a Pillow image or `Patches`
    image_mode: str | None = None  # the same for all prompts of a call
    first_page: int = 0  # the number of its first image, if they are pages of a document


_Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]


class ImagesConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """How to cut up the request's images, for a model that has several ways."""

    image_mode: Annotated[str, Meta(max_length=64)] | None = None


class DocumentOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Makes the request's images, or its one PDF or TIFF, the pages of a document, read a window at a time."""

    pages_per_window: _Positive = 1
    max_window_tokens: _Positive | None = None  # of output; the request's own limit is for all windows together
    first_page: _Positive = 1
    last_page: _Positive | None = None
    dpi: Annotated[int, Meta(ge=18, le=600)] = 144  # for a PDF
    separator: Annotated[str, Meta(max_length=256)] = "\n\n"


class SessionParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which history a call's prompts go on from."""

    id: Key
    rid: Annotated[str, Meta(max_length=2 * MAX_ID_CHARS)] | None = None  # a sample's id is longer than its call's
    offset: int | None = None
    drop_previous_output: bool | None = None
    replace: bool | None = None
    share_history: bool | None = None  # asks for nothing: every turn's KV is in the prefix cache


class AdapterChoice(Struct, frozen=True, kw_only=True):
    """The ways to ask for a LoRA adapter. The first that names one counts."""

    lora_id: str = ""
    model: str = ""
    lora_path: PerPrompt = None  # an adapter's name, in spite of its own


class Placement(Struct, kw_only=True):
    """What a gateway adds to a request. Every request that reaches the engine derives from it."""

    # One value, or one for each prompt, or one for each sample.
    bootstrap_host: str | list[str | None] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int | None] | None = None
    disagg_prefill_dp_rank: int | None = None
    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None  # the older name of `routed_dp_rank`


class Call(Struct, frozen=True, kw_only=True):
    """Errors name its parts as `/generate` does, in backticks."""

    prompts: list[Prompt]
    batch: bool = False  # even a batch of one gives its prompt a child id
    first_index: int = 0  # the number of its first prompt, if it is one part of a larger batch
    rid: str | list[str] | None = None
    secret_id: str | None = None  # aborts and look-ups know the call by it, but no report shows it
    stream: bool = False
    default_max_tokens: int | None = DEFAULT_MAX_TOKENS  # None fills the context
    clip_length: bool = False  # even a stated length gives way to the context's
    model_defaults: bool = False  # whether the checkpoint's generation defaults apply
    priority: int | None = None
    session: SessionParams | None = None
    adapter: AdapterChoice = AdapterChoice()
    placement: Placement = field(default_factory=Placement)
    embed: bool = False  # it asks an embedding model for vectors, in place of text
    document: DocumentOptions | None = None


class PauseOptions(Struct, frozen=True):
    mode: PauseMode = "abort"
