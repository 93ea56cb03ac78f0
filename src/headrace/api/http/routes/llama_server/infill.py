"""llama-server's `/infill`, which editors call to complete the code at the cursor."""

from collections import defaultdict
from typing import Any, Final

from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import JSON, POST, Contract, Routes
from headrace.api.http.reply.json_responses import json_response
from headrace.api.http.reply.sse import EventSource, event_stream
from headrace.api.http.routes.llama_server.infill_request import InfillRequest
from headrace.api.http.routes.openai.errors import error_body
from headrace.core.errors import InvalidRequestError
from headrace.core.messages import Stopped
from headrace.core.sampling import StopMatch
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.service import Service

routes: Final = Routes(error_body)

Fields = dict[str, Any]  # `response_fields` decides which keys a result has.

_FIELD_NAMES: Final = {"prefix": "input_prefix", "suffix": "input_suffix", "input_ids": "input_prefix"}


@routes.add(
    POST,
    "/infill",
    contract=Contract(
        "Fill in the code between a prefix and a suffix, as llama-server does",
        InfillRequest,
        {JSON: Fields | list[Fields]},
        events=Fields,
    ),
)
async def infill(raw_request: HttpRequest) -> ASGIApp:
    request, service = await raw_request.json(InfillRequest), raw_request.service

    async def submit() -> _InfillReader:
        try:
            room = await raw_request.run_by_size(lambda: request.output_room(service.info.limits.max_request_tokens))
            prefix = request.input_prefix + request.prompt
            prompt = await service.fim_prompt(prefix, request.input_suffix, request.input_extra, room)
            generation = await service.submit(await raw_request.run_by_size(lambda: request.call(prompt)))
        except InvalidRequestError as error:
            raise error.with_field_names(request.field_names() | _FIELD_NAMES) from None
        return _InfillReader(service, request, generation, prompt.dropped_files)

    async def open_stream() -> EventSource:
        reader = await submit()
        return EventSource(reader.generation, reader.frames)

    if request.stream:
        return await event_stream(open_stream(), lambda error: [error_body(error)], ends_with_done=False)
    return json_response(await (await submit()).full())


class _InfillReader:
    """Reads a generation, and formats each sample as llama-server's frames or as its final result.

    It also enforces `t_max_predict_ms`, by ending a sample at its first line break after that time. The reader stops
    once every sample has ended, and closing the generation then aborts those that the engine is still running.
    """

    def __init__(self, service: Service, request: InfillRequest, generation: Generation, truncated: bool) -> None:
        self.generation = generation
        self._request = request
        self._common = {
            "model": request.model or service.reports.model_name,
            "truncated": truncated,
            "generation_settings": {"n_ctx": service.info.limits.max_request_tokens},
        }
        self._ended: set[int] = set()  # the indexes of the samples that have ended

    async def frames(self) -> list[Fields] | None:
        if not (deltas := await self._read()):
            return None
        frames: list[Fields] = []
        for delta in deltas:
            if failure := delta.sample.failure:
                self._ended.update(range(len(self.generation.samples)))
                return [*frames, dict(error_body(failure))]
            text = self._take_text(delta)
            if text or (delta.tokens and self._request.return_tokens):
                frames.append(self._frame(delta.sample, text, delta.tokens))
            if self._ends_now(delta):
                frames.append(self._result(delta.sample, "", []))
        return frames

    async def full(self) -> Fields | list[Fields]:
        texts: defaultdict[int, list[str]] = defaultdict(list)
        results: dict[int, Fields] = {}
        with self.generation:
            while deltas := await self._read():
                for delta in deltas:
                    sample = delta.sample
                    if failure := sample.failure:
                        raise failure
                    texts[sample.index].append(self._take_text(delta))
                    if self._ends_now(delta):
                        results[sample.index] = self._result(sample, "".join(texts[sample.index]), sample.output_ids)
        return results[0] if len(results) == 1 else [results[index] for index in sorted(results)]

    async def _read(self) -> list[Delta]:
        """Returns the new output of the samples that have not ended, or an empty list once all have."""
        while len(self._ended) < len(self.generation.samples):
            if deltas := [each for each in await self.generation.read() if each.sample.index not in self._ended]:
                return deltas
        return []

    def _is_out_of_time(self, delta: Delta) -> bool:
        sample = delta.sample
        overdue = 0 < self._request.t_max_predict_ms < 1000 * (sample.last_token_at - sample.first_token_at)
        return overdue and sample.finish_info is None and "\n" in delta.text

    def _take_text(self, delta: Delta) -> str:
        return delta.text[: delta.text.rindex("\n") + 1] if self._is_out_of_time(delta) else delta.text

    def _ends_now(self, delta: Delta) -> bool:
        """Returns whether this delta is the sample's last, and if so records that the sample has ended."""
        if delta.sample.finish_info or self._is_out_of_time(delta):
            self._ended.add(delta.sample.index)
        return delta.sample.index in self._ended

    def _frame(self, sample: Sample, text: str, tokens: list[int]) -> Fields:
        return {
            "index": sample.index,
            "content": text,
            "tokens": [*tokens] if self._request.return_tokens else [],
            "stop": False,
            "tokens_predicted": sample.completion_tokens,
            "tokens_evaluated": sample.prompt_tokens,
        }

    def _result(self, sample: Sample, text: str, tokens: list[int]) -> Fields:
        stop_type, word = "limit", ""
        match sample.finish_info and sample.finish_info.reason:
            case Stopped(matched=int()):
                stop_type = "eos"
            case Stopped(matched=StopMatch(pattern=pattern)) if pattern != self._request.indent_regex():
                stop_type, word = "word", pattern
        result = self._frame(sample, text, tokens) | self._common
        result |= {
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": word,
            "tokens_cached": sample.prompt_tokens + sample.completion_tokens,  # llama-server counts the whole sequence.
            "timings": self._timings(sample),
        }
        return _select(result, self._request.response_fields) if self._request.response_fields else result

    def _timings(self, sample: Sample) -> Fields:
        prefill = (sample.first_token_at or sample.last_output_at) - self.generation.arrived_at
        return {
            "cache_n": sample.cached_tokens,
            **_rates("prompt", sample.prompt_tokens - sample.cached_tokens, prefill),
            **_rates("predicted", sample.completion_tokens, sample.last_token_at - sample.first_token_at),
        }


def _rates(stage: str, tokens: int, seconds: float) -> Fields:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }


def _select(result: Fields, paths: list[str]) -> Fields:
    """Returns the values at `paths`, such as "timings/prompt_n", each under its path. Unknown paths are skipped."""
    nested = {
        f"{key}/{name}": each
        for key, value in result.items()
        if isinstance(value, dict)
        for name, each in value.items()
    }
    available = result | nested
    return {path: available[path] for path in paths if path in available}
