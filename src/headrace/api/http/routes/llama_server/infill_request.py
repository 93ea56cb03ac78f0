"""The request of `/infill`."""

from typing import Annotated, Any, ClassVar, Final, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from headrace.api.http.routes.openai.request import OpenAIRequest
from headrace.service.inputs.fim_inputs import FimPrompt, SourceFile
from headrace.service.protocol.call import Call, Key, LogprobRequest
from headrace.service.protocol.unimplemented_fields import INPUTS, OPENAI, SAMPLING, unsupported

_MAX_FILES: Final = 1024
_MAX_RESPONSE_FIELDS: Final = 64
_MAX_INDENT: Final = 128  # A deeper `n_indent` counts as this, which keeps its regex short.
# llama-server's `infill` sampler keeps the second most likely token only if it is at least half as likely as the first.
_INFILL_MIN_P: Final = 0.5

# The samplers from "dry" on do nothing, because a request that sets their parameters is refused.
_Sampler = Literal[
    "penalties", "top_k", "top_p", "min_p", "temperature", "infill", "dry", "top_n_sigma", "typ_p", "xtc"
]
# For each sampler, the values of `sampling_params` that turn it off.
_OFF: Final[dict[str, dict[str, float]]] = {
    "penalties": {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
    "top_k": {"top_k": -1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}


class InfillRequest(OpenAIRequest, kw_only=True):
    unimplemented_fields: ClassVar = INPUTS | SAMPLING | OPENAI

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[SourceFile], Meta(max_length=_MAX_FILES)] = field(default_factory=list)
    prompt: str = ""  # the text of the cursor's line, which follows `input_prefix`
    n_indent: Annotated[int, Meta(ge=0)] = 0
    t_max_predict_ms: Annotated[int, Meta(lt=2**62)] = 0  # 0 or less means no limit
    samplers: list[_Sampler] | None = None
    response_fields: Annotated[list[Key], Meta(max_length=_MAX_RESPONSE_FIELDS)] = field(default_factory=list)
    return_tokens: bool = False

    # These defaults are llama-server's.
    temperature: float | None = 0.8
    top_k: int | None = 40
    top_p: float | None = 0.95
    min_p: float | None = 0.05

    def output_room(self, context: int) -> int:
        """Returns how many tokens of the context `input_extra` must leave free, which is at most a quarter."""
        asked = self._sampling().get("max_new_tokens")
        return context // 4 if asked is None else min(int(asked), context // 4)

    def indent_regex(self) -> str:
        """Returns the regex that matches the start of a line with less than `n_indent` of indentation, or ""."""
        # A counted repetition would be shorter, but a stream holds back much more text for a regex that has one.
        return r"\n" + "[ \t]?" * (min(self.n_indent, _MAX_INDENT) - 1) + "[^ \t]" if self.n_indent else ""

    def call(self, prompt: FimPrompt) -> Call:
        for name in ("return_token_ids", "session_params"):
            if getattr(self, name):
                raise unsupported(name)
        call = self.to_call(self.stopping_at(prompt.stop_token_ids).prompts([prompt.ids], LogprobRequest()), chat=False)
        # `t_max_predict_ms` needs to see the output as it arrives, even for a reply that is not streamed.
        return replace(call, stream=True, default_max_tokens=None, clip_length=True)

    def _sampling(self) -> dict[str, Any]:
        sampling = super()._sampling()
        if self.samplers is not None:
            for name in _OFF.keys() - self.samplers:
                sampling |= _OFF[name]
            if "infill" in self.samplers:
                sampling["min_p"] = max(sampling["min_p"], _INFILL_MIN_P)
        if self.n_indent:
            given = [self.stop_regex] if isinstance(self.stop_regex, str) else self.stop_regex or []
            sampling["stop_regex"] = [*given, self.indent_regex()]
        return sampling
