"""The fields that chat and completion requests have in common."""

import math
from typing import Annotated, Any, Final, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.api.http.routes.openai.grammar_fields import GrammarFields
from headrace.config.field_types import Int64
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import (
    AdapterSelector,
    Call,
    LogprobRequest,
    ModelName,
    PerPrompt,
    Prompt,
    PromptSource,
    SessionParams,
)
from headrace.service.protocol.parsing import per_prompt

# Maps each `sampling_params` key to its field in this request. The service validates the values.
_SAMPLING_FIELDS: Final[dict[str, str]] = {
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "n", "logit_bias")},
    **{name: name for name in ("frequency_penalty", "presence_penalty", "repetition_penalty")},
    **{name: name for name in ("stop", "stop_regex", "stop_token_ids")},
    **{name: name for name in ("ignore_eos", "no_stop_trim", "skip_special_tokens", "stream_interval")},
    **{name: name for name in ("custom_logit_processor", "custom_params")},
}
# llama-server and vLLM have other names for some sampling fields. This maps the `sampling_params` key to that other
# name, and to the value that means "not set".
_ALIASES: Final = {
    "max_new_tokens": ("n_predict", -1),
    "n": ("n_cmpl", 1),
    "repetition_penalty": ("repeat_penalty", 1),
    "no_stop_trim": ("include_stop_str_in_output", False),
}
# These fields all mean the same: the maximum number of reasoning tokens, or -1 for no limit.
_BUDGET_FIELDS: Final = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
# llama-server's `repeat_last_n` limits penalties to the last N tokens, which this server cannot do. Two values are
# accepted anyway: -1, which means the whole context, and 64, which is llama-server's default.
_ACCEPTED_REPEAT_LAST_N: Final = (-1, 64)
_MAX_BIASES: Final = Meta(max_length=1 << 19)  # This is larger than any vocabulary.

_Biases = Annotated[dict[str, float | bool], _MAX_BIASES] | Annotated[list[tuple[int, float | bool]], _MAX_BIASES]
_Budget = Annotated[int, Meta(ge=-1, lt=2**62)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIRequest(GrammarFields, kw_only=True):
    model: ModelName = ""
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

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    n: int | None = None
    logit_bias: _Biases | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] | None = None
    stop_regex: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    stream_interval: int | None = None

    n_predict: int | None = None
    n_cmpl: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: _Budget = -1
    reasoning_budget_tokens: _Budget = -1
    thinking_budget_tokens: _Budget = -1

    def field_names(self) -> dict[str, str]:
        """Returns this request's name for each sampling field of `/generate`, for error messages."""
        names = self._sampling_field_names()
        if grammar := self.requested_grammar():
            names[grammar.kind] = grammar.field
        if budget := self._reasoning_budget_field():
            names |= dict.fromkeys(("thinking_budget", "custom_params"), budget)
        return names

    def adapter(self) -> AdapterSelector:
        return AdapterSelector(model=self.model, lora_path=self.lora_path)

    def stopping_at(self, token_ids: list[int]) -> Self:
        """Returns a copy of the request that treats these tokens as further EOS tokens."""
        return self if self.ignore_eos else replace(self, stop_token_ids=[*(self.stop_token_ids or ()), *token_ids])

    def to_call(self, prompts: list[Prompt], chat: bool, batch: bool = False, secret_id: str | None = None) -> Call:
        """Returns the `Call` that the service runs for these prompts.

        By default, a chat request may generate until the context is full, and uses the checkpoint's sampling settings.
        Agents send a large `max_tokens` whatever the model, so a chat's is lowered to what fits. A completion request
        generates 16 tokens by default, and ignores the checkpoint's settings.
        """
        return Call(
            prompts=prompts,
            batch=batch,
            rid=self.rid,
            secret_id=secret_id,
            stream=self.stream,
            default_max_tokens=None if chat else 16,
            clip_length=chat,
            model_defaults=chat,
            priority=self.priority,
            session=self.session_params,
            adapter=self.adapter(),
            routing=self,
        )

    def prompts(
        self, sources: list[PromptSource], logprobs: LogprobRequest, image_mode: str | None = None
    ) -> list[Prompt]:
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
                add_special_tokens=self._adds_special_tokens(),
            )
            for source, salt, key in zip(sources, salts, keys, strict=True)
        ]

    def _adds_special_tokens(self) -> bool:
        return True

    def _sampling_field_names(self) -> dict[str, str]:
        """Maps each `sampling_params` key to the field that supplies it, which is an alias if the client used one."""
        length = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        names = {**_SAMPLING_FIELDS, "max_new_tokens": length}
        for key, (alias, default) in _ALIASES.items():
            value, alias_value = getattr(self, names[key]), getattr(self, alias)
            if alias_value is None or (alias_value == default and value is not None):
                continue
            if value not in (None, default, alias_value):
                raise _conflict(names[key], alias)
            names[key] = alias
        return names

    def _reasoning_budget_field(self) -> str | None:
        given = [name for name in _BUDGET_FIELDS if getattr(self, name) != -1]
        for other in given[1:]:
            if getattr(self, other) != getattr(self, given[0]):
                raise _conflict(given[0], other)
        return given[0] if given else None

    def _sampling(self) -> dict[str, Any]:
        values = {key: getattr(self, name) for key, name in self._sampling_field_names().items()}
        sampling = {name: value for name, value in values.items() if value is not None}
        if sampling.get("max_new_tokens") == -1:  # llama-server's way to fill the context
            sampling["max_new_tokens"] = None
        if self.seed == -1:  # llama-server's and vLLM's way to give no seed
            del sampling["sampling_seed"]
        if self.logit_bias is not None:
            sampling["logit_bias"] = _biases(self.logit_bias)
        if grammar := self.requested_grammar():
            sampling[grammar.kind] = grammar.source
        if budget := self._reasoning_budget_field():
            sampling["custom_params"] = (self.custom_params or {}) | {"thinking_budget": getattr(self, budget)}
        penalizes = sampling.get("repetition_penalty", 1) != 1 or self.frequency_penalty or self.presence_penalty
        if penalizes and self.repeat_last_n not in _ACCEPTED_REPEAT_LAST_N:
            raise InvalidRequestError("`repeat_last_n` is not supported: a penalty counts all output.", "repeat_last_n")
        return sampling


def _biases(given: _Biases) -> dict[str, float]:
    """Returns `logit_bias` as a dict of floats.

    As in llama-server, the field may also be a list of [token, bias] pairs, and a bias of `false` bans the token.
    """
    pairs = given.items() if isinstance(given, dict) else given
    return {str(token): -math.inf if bias is False else float(bias) for token, bias in pairs}


def _conflict(field: str, other: str) -> InvalidRequestError:
    return InvalidRequestError(f"`{field}` and `{other}` mean the same, but have different values.", other)
