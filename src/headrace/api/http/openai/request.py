"""The fields that chat and completion requests have in common."""

from typing import Any, Final

from msgspec import Struct

from headrace.api.http.openai.response_format import grammar_field
from headrace.core.config import Int64
from headrace.core.errors import InvalidRequestError
from headrace.service.call import (
    AdapterChoice,
    Call,
    LogprobRequest,
    PerPrompt,
    Placement,
    Prompt,
    SessionParams,
    Source,
)
from headrace.service.parsing import per_prompt
from headrace.service.sampling import GRAMMAR_FIELDS

# Those that `sampling_params` has too, by their names there. The service checks their values.
_SAMPLING_FIELDS: Final[dict[str, str]] = {
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "n", "logit_bias")},
    **{name: name for name in ("frequency_penalty", "presence_penalty", "repetition_penalty")},
    **{name: name for name in ("stop", "stop_regex", "stop_token_ids")},
    **{name: name for name in ("ignore_eos", "no_stop_trim", "skip_special_tokens")},
    **{name: name for name in ("custom_logit_processor", "custom_params")},
    **{name: name for name in GRAMMAR_FIELDS},
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIRequest(Placement, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    rid: str | list[str] | None = None
    cache_salt: PerPrompt = None
    extra_key: PerPrompt = None
    lora_path: PerPrompt = None
    return_token_ids: bool = False
    require_reasoning: bool = False
    priority: Int64 | None = None
    session_params: SessionParams | None = None
    response_format: dict[str, Any] | None = None

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    n: int | None = None
    logit_bias: dict[str, float] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] | None = None
    stop_regex: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None

    def field_names(self) -> dict[str, str]:
        """This request's name for each sampling field of `/generate`."""
        return self._plain_fields() | dict.fromkeys(grammar_field(self.response_format), "response_format")

    def adapter(self) -> AdapterChoice:
        return AdapterChoice(model=self.model, lora_path=self.lora_path)

    def to_call(self, prompts: list[Prompt], chat: bool, batch: bool = False, secret_id: str | None = None) -> Call:
        """A chat may fill the context, and takes the checkpoint's sampling defaults. A completion does neither."""
        return Call(
            prompts=prompts,
            batch=batch,
            rid=self.rid,
            secret_id=secret_id,
            stream=self.stream,
            default_max_tokens=None if chat else 16,
            model_defaults=chat,
            priority=self.priority,
            session=self.session_params,
            adapter=self.adapter(),
            placement=self,
        )

    def prompts(self, sources: list[Source], logprobs: LogprobRequest, image_mode: str | None = None) -> list[Prompt]:
        sampling = self._sampling()
        salts = per_prompt("cache_salt", self.cache_salt, len(sources))
        keys = per_prompt("extra_key", self.extra_key, len(sources))
        return [
            Prompt(
                source=source,
                sampling=sampling,
                logprobs=logprobs,
                cache_salt=salt or "",
                extra_key=key or "",
                require_reasoning=self.require_reasoning,
                image_mode=image_mode,
            )
            for source, salt, key in zip(sources, salts, keys, strict=True)
        ]

    def _plain_fields(self) -> dict[str, str]:
        length = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {**_SAMPLING_FIELDS, "max_new_tokens": length}

    def _sampling(self) -> dict[str, Any]:
        values = {native: getattr(self, name) for native, name in self._plain_fields().items()}
        grammar = grammar_field(self.response_format)
        for name in GRAMMAR_FIELDS if grammar else ():
            if values[name] not in (None, ""):
                raise InvalidRequestError(f"Give only one of `{name}` and `response_format`.", "response_format")
        return {name: value for name, value in values.items() if value is not None} | grammar
