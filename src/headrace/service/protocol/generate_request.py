"""SGLang's `/generate` request, which HTTP and the Python API share."""

from typing import Any, ClassVar

from msgspec import field

from headrace.config.field_types import Int64
from headrace.service.protocol import limits
from headrace.service.protocol.call import (
    DEFAULT_MAX_TOKENS,
    AdapterSelector,
    Call,
    DocumentOptions,
    ImagesConfig,
    LogprobRequest,
    PerPrompt,
    Prompt,
    RoutingFields,
    SessionParams,
)
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.parsing import one_each, per_prompt, text_or_input_ids, token_lists
from headrace.service.protocol.unimplemented_fields import INPUTS, NATIVE, SAMPLING


class GenerateRequest(RoutingFields, kw_only=True):
    unimplemented_fields: ClassVar = INPUTS | SAMPLING | NATIVE

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = field(default_factory=dict)
    custom_logit_processor: str | list[str | None] | None = None
    rid: str | list[str] | None = None
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] = field(default_factory=list)
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    require_reasoning: bool | list[bool] = False
    max_thinking_tokens: int | None = None
    cache_salt: PerPrompt = None
    extra_key: PerPrompt = None
    lora_path: PerPrompt = None
    priority: Int64 | None = None
    session_params: SessionParams | None = None
    image_data: Any = None
    images_config: ImagesConfig = ImagesConfig()
    document: DocumentOptions | None = None

    def to_call(self) -> Call:
        sources, batch = text_or_input_ids(self.text, self.input_ids)
        count = len(sources)
        check_limit("text" if self.input_ids is None else "input_ids", count, limits.MAX_SAMPLES, "prompts")
        prompts = [
            Prompt(
                source=source,
                sampling=sampling,
                logprobs=logprobs,
                cache_salt=salt or "",
                extra_key=key or "",
                require_reasoning=require_reasoning,
                images=images,
                image_mode=self.images_config.image_mode,
            )
            for source, sampling, logprobs, salt, key, require_reasoning, images in zip(
                sources,
                self._sampling_params(count),
                self._logprobs(count),
                per_prompt("cache_salt", self.cache_salt, count),
                per_prompt("extra_key", self.extra_key, count),
                per_prompt("require_reasoning", self.require_reasoning, count),
                self._images(count, batch),
                strict=True,
            )
        ]
        return Call(
            prompts=prompts,
            batch=batch,
            rid=self.rid,
            stream=self.stream,
            default_max_tokens=None if self.document else DEFAULT_MAX_TOKENS,
            priority=self.priority,
            session=self.session_params,
            adapter=AdapterSelector(lora_path=self.lora_path),
            routing=self,
            document=self.document,
        )

    def _sampling_params(self, count: int) -> list[dict[str, Any]]:
        given, processors = self.sampling_params, self.custom_logit_processor
        # All prompts share one dict here, which lets the service validate it only once.
        if not isinstance(given, list) and not isinstance(processors, list):
            return [self._with_top_level_fields(given, processors)] * count
        params_per_prompt = per_prompt("sampling_params", given, count)
        return list(
            map(
                self._with_top_level_fields,
                params_per_prompt,
                per_prompt("custom_logit_processor", processors or None, count),
            )
        )

    def _with_top_level_fields(self, sampling: dict[str, Any], processor: str | None) -> dict[str, Any]:
        """Returns `sampling` with the fields that SGLang takes outside `sampling_params`."""
        if processor:
            sampling = sampling | {"custom_logit_processor": processor}
        if self.max_thinking_tokens is not None and isinstance(custom := sampling.get("custom_params") or {}, dict):
            sampling = sampling | {"custom_params": custom | {"thinking_budget": self.max_thinking_tokens}}
        return sampling

    def _images(self, count: int, batch: bool) -> list[tuple[object, ...]]:
        """Returns each prompt's images. A batch takes one image for all prompts, or a list with an entry for each."""
        given = self.image_data
        if not batch or not isinstance(given, list | tuple) or not given:
            return [_image_sources(given)] * count
        return list(map(_image_sources, one_each("image_data", list(given), count)))

    def _logprobs(self, count: int) -> list[LogprobRequest]:
        requested_ids = [[] if item is None else item for item in self.token_ids_logprob]
        id_lists, is_per_prompt = token_lists("token_ids_logprob", requested_ids)
        token_ids = [tuple(ids) for ids in id_lists]
        return [
            LogprobRequest(enabled=enabled, top=top, token_ids=ids, start=start, with_text=self.return_text_in_logprobs)
            for enabled, top, ids, start in zip(
                per_prompt("return_logprob", self.return_logprob, count),
                per_prompt("top_logprobs_num", self.top_logprobs_num, count),
                one_each("token_ids_logprob", token_ids, count) if is_per_prompt else token_ids * count,
                per_prompt("logprob_start_len", self.logprob_start_len, count),
                strict=True,
            )
        ]


def _image_sources(given: object) -> tuple[object, ...]:
    """Returns one prompt's `image_data` as a tuple, with each `{"url": ...}` unwrapped and blank entries dropped."""
    images = given if isinstance(given, list | tuple) else [given]
    sources = (image.get("url", image) if isinstance(image, dict) else image for image in images)
    return tuple(image for image in sources if image is not None and not (isinstance(image, str) and not image))
