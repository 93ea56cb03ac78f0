"""SGLang's `/generate` replies, which HTTP and the Python API share."""

import operator
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, Final, Literal

import msgspec

from headrace.core.errors import RequestError
from headrace.core.messages import FinishReason, ReachedLength, Stopped
from headrace.core.sampling import LogprobOptions, TokenLogprob
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.json_runs import encoded_runs, extend_runs
from headrace.service.outputs.sample import Delta, Sample, format_size
from headrace.service.outputs.speculation_reports import add_spec_stats
from headrace.service.protocol.call import Call
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.generate_response import (
    AbortFinish,
    GenerateResponse,
    LengthFinish,
    MetaInfo,
    RejectionFrame,
    StopFinish,
    WeightVersions,
)

ColumnName = Literal[
    "input_token_logprobs",
    "input_top_logprobs",
    "input_token_ids_logprobs",
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_ids_logprobs",
]
# The logprob lists of `meta_info`, by field name. A list has one row for each token, or holds those rows already
# encoded as JSON (see `json_runs.py`).
Columns = dict[ColumnName, list[Any]]

_INPUT_COLUMNS: Final = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
_OUTPUT_COLUMNS: Final = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")


class GenerateReplies:
    """Formats a generation's output as `/generate` replies: either one whole reply, or the frames of a stream.

    No frame shares a list with a later frame, so the receiver may keep or change a frame. Unless `as_objects` is set, a
    reply's long lists are already encoded, so the reply can only be sent as JSON.
    """

    def __init__(
        self, request: GenerateRequest, call: Call, generation: Generation, incremental: bool, as_objects: bool = False
    ) -> None:
        self._as_objects = as_objects
        self.generation = generation
        self._has_many_replies = call.batch or len(generation.samples) > 1
        self._incremental = incremental
        self._with_prompt_ids = request.return_prompt_token_ids
        self._token_text = generation.tokenizer.token_text if request.return_text_in_logprobs else _no_text
        # Each unfinished sample's text, token ids and logprobs so far. Unless streaming is incremental, every frame
        # repeats them.
        self._accumulated: dict[int, tuple[str, list[int], Columns]] = {}

    async def whole(self) -> GenerateResponse | list[GenerateResponse]:
        with self.generation:
            return await self.generation.format_result(self._whole)

    def _whole(self, deltas: Iterable[Delta]) -> GenerateResponse | list[GenerateResponse]:
        if not self._has_many_replies:
            return self.reply(next(iter(deltas)))
        return list(map(self.reply, deltas)) if self._as_objects else encoded_replies(deltas, self.reply)

    async def frames(self) -> list[GenerateResponse]:
        """Returns the next frames of a stream, or an empty list once it has ended."""
        return await self.generation.format_deltas(
            await self.generation.read(), lambda deltas: list(map(self._frame, deltas))
        )

    def _frame(self, delta: Delta) -> GenerateResponse:
        frame = self.reply(delta)
        if self._has_many_replies:
            frame["index"] = delta.sample.index
        return frame

    def reply(self, delta: Delta) -> GenerateResponse:
        sample = delta.sample
        text, ids, columns = delta.text, delta.tokens, logprob_columns(delta, self._token_text, self._as_objects)
        if earlier := self._accumulated.pop(sample.index, None):
            text, ids = earlier[0] + text, earlier[1] + ids
            join = operator.add if self._as_objects else extend_runs
            columns = {name: join(column, columns[name]) for name, column in earlier[2].items()}
        if sample.finish_info is None and not self._incremental:
            self._accumulated[sample.index] = (
                text,
                ids.copy(),
                {name: column.copy() for name, column in columns.items()},
            )
        reply: GenerateResponse = {
            "text": text,
            "output_ids": ids,
            "meta_info": meta_info(self.generation, sample, columns),
        }
        if not self.generation.has_text:
            del reply["text"]
        if self._with_prompt_ids:
            reply["prompt_token_ids"] = sample.prompt_ids.copy() if self._as_objects else sample.prompt_ids
        return reply


def encoded_replies(deltas: Iterable[Delta], format_reply: Callable[[Delta], object]) -> list[Any]:
    """Formats a reply for each delta, and returns them as a list that can only be sent as JSON.

    Each small reply is encoded as soon as it is formatted, so that a call with thousands of samples never holds all of
    its replies as Python objects.
    """
    replies: list[Any] = []
    for delta in deltas:
        replies += [format_reply(delta)] if format_size([delta]).is_large else encoded_runs([format_reply(delta)])
    return replies


def failed_frame(error: RequestError) -> RejectionFrame:
    """Returns the last frame of a stream whose call was refused after the stream had begun."""
    return {"text": "", "output_ids": [], "meta_info": {"finish_reason": _abort_finish(error.message, error.status)}}


def meta_info(generation: Generation, sample: Sample, logprobs: Columns) -> MetaInfo:
    meta: MetaInfo = {
        "id": sample.rid,
        "finish_reason": None,
        "prompt_tokens": sample.prompt_tokens,
        "completion_tokens": sample.completion_tokens,
        "cached_tokens": sample.cached_tokens,
        "cached_tokens_details": {"device": 0, "host": 0} | sample.cached_by_tier if sample.cached_tokens else None,
        "reasoning_tokens": sample.reasoning_tokens,
        "num_retractions": sample.num_retractions,
        **weight_versions(sample),  # type: ignore[typeddict-item]  # mypy wants the optional keys too
        "dp_rank": sample.dp_rank,
    }
    if logprobs:
        for name, column in logprobs.items():
            meta[name] = column
        meta["output_token_logprobs_length"] = sample.completion_tokens
    if sample.finish_info is not None:
        timings = sample.finish_info.timings
        meta["finish_reason"] = _finish_reason(sample.finish_info.reason)
        meta["e2e_latency"] = sample.last_output_at - generation.arrived_at
        meta["timings"] = {"queue": timings.queue, "prefill": timings.prefill, "decode": timings.decode}
        if recomputed := sample.finish_info.recomputed_tokens:
            meta["recomputed_tokens"] = recomputed
        add_spec_stats(meta, sample.finish_info.drafts, sample.completion_tokens)
        if sample.page_groups is not None:
            meta["windows"] = msgspec.to_builtins(sample.page_groups)
    return meta


def weight_versions(sample: Sample) -> WeightVersions:
    """Returns the weight version fields of `meta_info`. The token ranges are added once the sample has finished."""
    fields: WeightVersions = {"weight_version": sample.weight_version}
    if finish_info := sample.finish_info:
        fields["weight_versions"] = msgspec.to_builtins(finish_info.weight_spans)
        if finish_info.prefill_spans is not None:
            fields["prefill_weight_versions"] = msgspec.to_builtins(finish_info.prefill_spans)
    return fields


def matched_stop(reason: Stopped) -> int | str:
    return reason.matched if isinstance(reason.matched, int) else reason.matched.pattern


def _finish_reason(reason: FinishReason) -> StopFinish | LengthFinish | AbortFinish:
    if isinstance(reason, Stopped):
        return {"type": "stop", "matched": matched_stop(reason)}
    if isinstance(reason, ReachedLength):
        return {"type": "length", "length": reason.length, "ignored_stop": None}
    return _abort_finish(reason.message, reason.status)


def _abort_finish(message: str, status: int | None) -> AbortFinish:
    return {"type": "abort", "message": message, "status_code": status, "err_type": None}


def _no_text(token: int) -> None:
    return None


def logprob_columns(
    delta: Delta, token_text: Callable[[int], str | None] = _no_text, as_objects: bool = False
) -> Columns:
    """Returns the logprob lists of `meta_info` for the new tokens in `delta`."""
    sample = delta.sample
    options = sample.request.logprobs if sample.request else None
    if options is None:
        return {}
    start = options.prompt_start if delta.first else None
    rows = _rows(_INPUT_COLUMNS, [] if start is None else sample.prompt_logprobs, options, token_text)
    if start is not None:
        # The input lists start with the token at `logprob_start_len`, for which no logprob is computed. Its row has
        # None in place of one.
        token = sample.prompt_ids[start]
        for name, column in rows.items():
            rows[name] = chain([(None, token, token_text(token)) if name == "input_token_logprobs" else None], column)
    rows |= _rows(_OUTPUT_COLUMNS, delta.logprobs, options, token_text)
    if as_objects:
        return {name: list(column) for name, column in rows.items()}
    return {name: encoded_runs(column, sample.logprobs_per_token) for name, column in rows.items()}


def _rows(
    names: tuple[ColumnName, ...],
    logprobs: list[TokenLogprob],
    options: LogprobOptions,
    token_text: Callable[[int], str | None],
) -> dict[ColumnName, Iterable[Any]]:
    def triples(pairs: Iterable[tuple[int, float]]) -> list[tuple[float, int, str | None]]:
        return [(logprob, token, token_text(token)) for token, logprob in pairs]

    sampled_name, top_name, requested_name = names
    rows: dict[ColumnName, Iterable[Any]] = {
        sampled_name: ((entry.logprob, entry.token, token_text(entry.token)) for entry in logprobs)
    }
    if options.top:
        rows[top_name] = (triples(entry.top) for entry in logprobs)
    if options.token_ids:
        requested_pairs = (zip(options.token_ids, entry.asked, strict=True) for entry in logprobs)
        rows[requested_name] = map(triples, requested_pairs)
    return rows
