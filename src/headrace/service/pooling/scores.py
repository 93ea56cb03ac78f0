"""The score API: the probability that a generation model gives each label token after each prompt."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from headrace.core.errors import Field, InvalidRequestError
from headrace.service.outputs.generate_reply import weight_versions
from headrace.service.outputs.sample import Delta
from headrace.service.pooling.fields import BatchFields
from headrace.service.pooling.split import run_in_parts
from headrace.service.protocol import diffusion_rules, limits
from headrace.service.protocol.call import LogprobRequest, Prompt, PromptSource
from headrace.service.protocol.generate_response import WeightVersions
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.parsing import texts_or_token_lists
from headrace.service.protocol.sampling import GRAMMAR_FIELDS
from headrace.service.resources.workers import InputSize
from headrace.service.service import Service

# The engine reports logprobs only for a token that it samples, so each prompt generates one. The other values override
# any `--preferred-sampling-params` that would change the logits.
RAW_LOGITS_PARAMS: Final = {
    "max_new_tokens": 1,
    "min_new_tokens": 0,
    "n": 1,
    "temperature": 0,
    "logit_bias": {},
    "custom_logit_processor": "",
    "custom_params": {},
    **{str(name): "" for name in GRAMMAR_FIELDS},
}
_FIELD_NAMES: Final = {"text": "items", "input_ids": "items", "token_ids_logprob": "label_token_ids"}


class ScoreRequest(BatchFields, kw_only=True):
    query: str | list[int]
    items: str | list[str | int | list[int]]
    label_token_ids: tuple[int, ...] = ()
    apply_softmax: bool = False
    item_first: bool = False
    temperature: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0


class ScoreResult(Struct, frozen=True):
    scores: list[list[float]]  # a row for each item, and a column for each label
    prompt_tokens: int
    metadata: WeightVersions | None  # the weight versions of the first row


async def score(service: Service, request: ScoreRequest, keep: Callable[[list[float]], Any] = list) -> ScoreResult:
    """Returns a row of scores for each item, with one score for each label token.

    `keep` converts each row before it is stored. A caller can use it to encode the rows as they arrive, so that
    millions of scores are never held as Python floats.
    """
    service.check_generates()
    if service.info.model.diffusion:
        raise diffusion_rules.refusal("Scoring the next token")
    items = await service.workers.run(lambda: _checked_items(request), InputSize(cheap_values=len(request.items)))
    logprobs = LogprobRequest(enabled=True, token_ids=request.label_token_ids)

    def prompt_at(index: int) -> Prompt:
        pair = (items[index], request.query) if request.item_first else (request.query, items[index])
        return Prompt(source=_joined(*pair), sampling=RAW_LOGITS_PARAMS, logprobs=logprobs)

    def to_rows(deltas: list[Delta]) -> list[list[float]]:
        # `asked` holds the logprobs of the requested token ids, which here are the label tokens.
        return [keep(_row(request, delta.logprobs[0].asked)) for delta in deltas]

    rows: list[list[float]] = []
    metadata: WeightVersions | None = None
    prompt_tokens, sizes = 0, [len(request.query) + len(item) + len(request.label_token_ids) for item in items]
    try:
        async for generation in run_in_parts(service, request, sizes, prompt_at, batch=True, embed=False):
            rows += await generation.format_deltas(await generation.result(), to_rows)
            prompt_tokens += sum(sample.prompt_tokens for sample in generation.samples)
            metadata = metadata or weight_versions(generation.samples[0])
    except InvalidRequestError as error:
        raise error.with_field_names(_FIELD_NAMES | {"return_logprob": "label_token_ids"}) from None
    return ScoreResult(rows, prompt_tokens, metadata)


def _checked_items(request: ScoreRequest) -> Sequence[str | list[int]]:
    if not request.label_token_ids:
        raise InvalidRequestError((Field("label_token_ids"), " must name at least one token."))
    if request.temperature != 1 and not request.apply_softmax:
        raise InvalidRequestError((Field("temperature"), " applies only with ", Field("apply_softmax"), "."))
    if not request.items:
        raise InvalidRequestError((Field("items"), " is empty."))
    items, _ = texts_or_token_lists("items", request.items)
    check_limit("items", len(items), limits.MAX_SAMPLES, "items")
    check_limit("query", len(request.query) * len(items), limits.MAX_CALL_TOKENS, "characters or ids over all items")
    num_scores = len(request.label_token_ids) * len(items)
    check_limit("label_token_ids", num_scores, limits.MAX_CALL_LOGPROBS, "scores over all items")
    return items


def _joined(first: str | list[int], second: str | list[int]) -> PromptSource:
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    raise InvalidRequestError("`query` and `items` must both be text, or both be token ids.", "items")


def _row(request: ScoreRequest, logprobs: Sequence[float]) -> list[float]:
    if not request.apply_softmax:
        return list(map(math.exp, logprobs))
    peak = max(logprobs)
    weights = [math.exp((logprob - peak) / request.temperature) for logprob in logprobs]
    total = sum(weights)
    return [weight / total for weight in weights]
