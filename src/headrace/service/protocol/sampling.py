"""Sampling parameters: their defaults, their ranges and what they mean to the engine."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Final, get_args

from msgspec import Meta, Struct, json

from headrace.config.model_args import ModelArgs
from headrace.config.sglang_variables import max_new_tokens_limit
from headrace.core.constraint import Grammar, GrammarKind
from headrace.core.errors import Field, InvalidRequestError, LaunchError
from headrace.core.info import ModelInfo
from headrace.core.sampling import NgramBan, Sampler, StopRule
from headrace.service.protocol import diffusion_rules, limits
from headrace.service.protocol.call import Call
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.logit_processors import ngram_ban
from headrace.service.protocol.parsing import UnknownFieldError, check_token_ids, convert
from headrace.service.protocol.unimplemented_fields import INPUTS, SAMPLING
from headrace.text.grammar.limits import check_grammar

# `_NEARLY_ZERO` is the smallest temperature or repetition penalty that a logit is divided by, and `_LARGEST_BIAS` is
# the largest `logit_bias`. With these bounds, no logit can overflow a float32.
_NEARLY_ZERO: Final = 1e-6
_LARGEST_BIAS: Final = 1e12

_UNIMPLEMENTED: Final = INPUTS | SAMPLING

GRAMMAR_FIELDS: Final[tuple[GrammarKind, ...]] = get_args(GrammarKind)


_Count = Annotated[int, Meta(ge=0, lt=2**62)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
_Stops = _Stop | Annotated[list[_Stop], Meta(max_length=limits.MAX_STOPS)]


class _CustomParams(Struct, frozen=True):
    """Other keys belong to a `custom_logit_processor`, and are ignored without one."""

    thinking_budget: Annotated[int, Meta(ge=-1, lt=2**62)] | None = None  # -1 for no limit


class SamplingParams(Struct, frozen=True, kw_only=True):
    max_new_tokens: _Count | None = None
    min_new_tokens: _Count = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0  # 0 keeps only the most likely token
    top_k: Annotated[int, Meta(ge=-1)] = -1  # 0 is no limit too, and is vLLM's default
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    logit_bias: dict[str, float] = {}
    sampling_seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    stop: _Stops = []
    stop_regex: _Stops = []
    stop_token_ids: list[int] = []
    json_schema: str | dict[str, Any] = ""
    regex: str = ""
    ebnf: str = ""
    structural_tag: str | dict[str, Any] = ""
    custom_logit_processor: str = ""
    custom_params: _CustomParams = _CustomParams()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # has no effect with a `tokenizer.json`, here or in SGLang
    stream_interval: Annotated[int, Meta(ge=1, lt=2**62)] | None = None


class Sampling(Struct, frozen=True, kw_only=True):
    """Validated sampling parameters, without the parts that depend on the prompt or the sample."""

    sampler: Sampler  # The dispatcher adds the seed and the sample index.
    stop: StopRule  # its `max_new_tokens` is not yet fitted to the context
    explicit_length: bool  # whether the caller chose `max_new_tokens`, which then may not be clipped
    grammar: Grammar | None
    thinking_budget: int | None
    n: int
    seed: int | None
    trim_stop: bool
    stream_interval: int


class SamplingRules:
    """Merges a client's sampling parameters over the server's and the model's defaults, and validates the result."""

    def __init__(self, args: ModelArgs, model: ModelInfo, eos_token_ids: frozenset[int]) -> None:
        self._vocab_size = model.vocab_size
        self._eos_token_ids = eos_token_ids
        self._suppressed = dict.fromkeys(model.suppressed_token_ids, -_LARGEST_BIAS)
        self._diffusion = model.diffusion
        self._stream_interval = args.stream_interval
        self._max_new_tokens = max_new_tokens_limit() or 2**62
        self._preferred = args.preferred_sampling_params
        self._model_defaults = _model_defaults(args, model)
        try:
            self.resolve({}, Call(prompts=[]))
        except InvalidRequestError as error:
            raise LaunchError(f"--preferred-sampling-params: {error}") from None

    def resolve(self, given: Mapping[str, Any], call: Call) -> Sampling:
        fields: dict[str, Any] = {"max_new_tokens": call.default_max_tokens}
        for layer in (self._model_defaults if call.model_defaults else {}, self._preferred, given):
            # A null length means "fill the context"; any other null leaves the default alone.
            fields |= {name: value for name, value in layer.items() if value is not None or name == "max_new_tokens"}
        params = _parse(fields)
        ban = ngram_ban(params.custom_logit_processor, fields.get("custom_params", {}), self._vocab_size)
        budget, sampler = params.custom_params.thinking_budget, self._sampler(params, ban)
        if self._diffusion:
            diffusion_rules.check_sampler(sampler)
        return Sampling(
            sampler=sampler,
            stop=self._stop_rule(params),
            explicit_length=given.get("max_new_tokens") is not None and not call.clip_length,
            grammar=_grammar(params),
            thinking_budget=None if budget == -1 else budget,
            n=params.n,
            seed=None if params.sampling_seed is None else params.sampling_seed % 2**63,
            trim_stop=not params.no_stop_trim,
            stream_interval=params.stream_interval or self._stream_interval,
        )

    def _sampler(self, params: SamplingParams, ban: NgramBan | None) -> Sampler:
        greedy = min(params.temperature, params.top_p) <= _NEARLY_ZERO
        return Sampler(
            temperature=0.0 if greedy else params.temperature,
            top_k=params.top_k if not greedy and 0 < params.top_k < self._vocab_size else 0,
            top_p=1.0 if greedy else params.top_p,
            min_p=0.0 if greedy else params.min_p,
            repetition_penalty=max(params.repetition_penalty, _NEARLY_ZERO),
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=self._logit_bias(params.logit_bias),
            ngram_ban=ban,
        )

    def _logit_bias(self, given: dict[str, float]) -> tuple[tuple[int, float], ...]:
        check_limit("logit_bias", len(given), self._vocab_size, "tokens")
        try:
            biases = {int(token): bias for token, bias in given.items()}
        except ValueError:
            raise InvalidRequestError(("The keys of ", Field("logit_bias"), " must be token ids.")) from None
        check_token_ids("logit_bias", list(biases), self._vocab_size)
        if any(map(math.isnan, biases.values())):
            raise InvalidRequestError(("The values of ", Field("logit_bias"), " must not be NaN."))
        biases |= self._suppressed
        return tuple((token, max(-_LARGEST_BIAS, min(bias, _LARGEST_BIAS))) for token, bias in biases.items())

    def _stop_rule(self, params: SamplingParams) -> StopRule:
        check_limit("stop_token_ids", len(params.stop_token_ids), self._vocab_size, "ids")
        check_token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size)
        token_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._eos_token_ids)
        banned = token_ids | {self._diffusion.mask_token} if self._diffusion else token_ids
        if params.min_new_tokens and len(banned) >= self._vocab_size:
            cause = Field("stop_token_ids"), " leaves no token to sample."
            raise InvalidRequestError((Field("min_new_tokens"), " cannot be met, because ", *cause))
        limit = self._max_new_tokens
        return StopRule(
            max_new_tokens=limit if params.max_new_tokens is None else min(params.max_new_tokens, limit),
            min_new_tokens=min(params.min_new_tokens, limit),
            token_ids=token_ids,
            strings=_patterns(params.stop),
            regexes=_patterns(params.stop_regex),
            skip_special_tokens=params.skip_special_tokens,
        )


def _parse(fields: dict[str, Any]) -> SamplingParams:
    _UNIMPLEMENTED.check(fields, SamplingParams.__struct_fields__)
    for name in fields:
        if name not in SamplingParams.__struct_fields__ and name not in _UNIMPLEMENTED:
            raise UnknownFieldError(f"`sampling_params` has the unknown key `{name[:80]}`.", name[:80])
    return convert(fields, SamplingParams, InvalidRequestError)


def _grammar(params: SamplingParams) -> Grammar | None:
    kinds = [kind for kind in GRAMMAR_FIELDS if getattr(params, kind) != ""]
    if not kinds:
        return None
    if len(kinds) > 1:
        raise InvalidRequestError(("Give only one of ", Field(kinds[0]), " and ", Field(kinds[1]), "."), kinds[1])
    source = getattr(params, kinds[0])
    grammar = Grammar(kinds[0], source if isinstance(source, str) else json.encode(source).decode())
    check_grammar(grammar)
    return grammar


def chat_sampling_defaults(args: ModelArgs, model: ModelInfo) -> dict[str, float]:
    """Returns the default sampling parameters of a chat, for a router that builds chat requests itself."""
    defaults = _model_defaults(args, model)
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    return defaults | {name: value for name in names if (value := args.preferred_sampling_params.get(name)) is not None}


def _model_defaults(args: ModelArgs, model: ModelInfo) -> dict[str, float]:
    defaults = dict(model.sampling_defaults) if args.sampling_defaults == "model" else {}
    if model.diffusion:
        # A diffusion checkpoint inherits a repetition penalty from its autoregressive base model. Diffusion models
        # refuse that penalty, so keeping it as a default would make every chat request fail.
        defaults.pop("repetition_penalty", None)
    if "top_k" in defaults:
        defaults["top_k"] = int(defaults["top_k"]) or -1  # transformers spells "no limit" as 0
    return defaults


def _patterns(given: str | list[str]) -> tuple[str, ...]:
    return tuple(filter(None, [given] if isinstance(given, str) else given))
