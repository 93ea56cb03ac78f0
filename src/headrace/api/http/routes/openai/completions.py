"""`/v1/completions`."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    JSON,
    POST,
    Contract,
    Routes,
)
from headrace.api.http.routes.openai.completions_request import CompletionRequest
from headrace.api.http.routes.openai.errors import OpenAIError, error_body
from headrace.api.http.routes.openai.reply import respond
from headrace.api.http.routes.openai.reply_types import (
    Completion,
    CompletionChunk,
    CompletionContent,
    CompletionLogprobs,
)
from headrace.core.errors import InvalidRequestError
from headrace.core.sampling import TokenLogprob
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.json_runs import encoded_runs
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.call import PromptSource
from headrace.service.protocol.limits import MAX_SAMPLES, check_limit

routes: Final = Routes(error_body)


@routes.add(
    POST,
    "/v1/completions",
    contract=Contract(
        "Continue a prompt, as OpenAI's Completions",
        CompletionRequest,
        {JSON: Completion},
        events=CompletionChunk | OpenAIError,
    ),
)
async def completions(raw_request: HttpRequest) -> ASGIApp:
    request = await raw_request.json(CompletionRequest)
    if request.echo:
        raw_request.service.check_has_text("echo")
    sources, batch = await raw_request.run_by_size(request.sources)
    check_limit("prompt", len(sources), MAX_SAMPLES, "prompts")
    if request.suffix:
        try:
            fim = await raw_request.service.fim_prompt(request.fim_prefix(sources), request.suffix)
        except InvalidRequestError as error:
            raise error.with_field_names({"prefix": "prompt"}) from None
        request, sources = request.stopping_at(fim.stop_token_ids), [fim.ids]
    logprobs = request.logprob_request()
    if logprobs.start == 0 and raw_request.service.args.disaggregation_mode == "decode":
        raise InvalidRequestError("A decode worker has no logprobs for `echo`. Use /generate.", "echo")
    prompts = await raw_request.run_by_size(lambda: request.prompts(sources, logprobs))
    call = request.to_call(prompts, chat=False, batch=batch)
    names = {"text": "prompt", "input_ids": "prompt", "top_logprobs_num": "logprobs", "return_logprob": "logprobs"}
    writer = _CompletionWriter(sources if request.echo else None, logprobs.enabled)
    return await respond(raw_request.service, request, call, writer, names)


class _CompletionWriter:
    """The `ChoiceWriter` of `/v1/completions`, which formats a choice's text and logprobs.

    With `echo`, the prompt's text and logprobs come before those of the output.
    """

    full_object = chunk_object = "text_completion"

    def __init__(self, echoed_prompts: list[PromptSource] | None, with_logprobs: bool) -> None:
        self._echoed_prompts = echoed_prompts
        self._with_logprobs = with_logprobs
        # The `text_offset` of each sample's next token, in characters, by sample index.
        self._offsets: Counter[int] = Counter()

    def chunk(self, generation: Generation, delta: Delta) -> tuple[CompletionContent, bool]:
        return self.full(generation, delta), bool(delta.text)

    def full(self, generation: Generation, delta: Delta) -> CompletionContent:
        sample, text = delta.sample, delta.text
        logprobs: list[TokenLogprob | int] = [*delta.logprobs]
        if self._echoed_prompts is not None and delta.first:
            text = _prompt_text(generation, self._echoed_prompts[sample.prompt_index], sample) + text
            logprobs = [*sample.prompt_ids[:1], *sample.prompt_logprobs, *logprobs]
        return {"text": text, "logprobs": self._logprobs(generation, sample, logprobs) if self._with_logprobs else None}

    def _logprobs(
        self, generation: Generation, sample: Sample, logprobs: list[TokenLogprob | int]
    ) -> CompletionLogprobs:
        """Formats the `logprobs` field of a choice.

        An item of `logprobs` that is a bare token id stands for the prompt's first token, which has no logprob.
        """
        tokenizer = generation.tokenizer

        def tokens() -> Iterator[int]:
            return (item if isinstance(item, int) else item.token for item in logprobs)

        def offsets() -> Iterator[int]:
            for token in tokens():
                yield self._offsets[sample.index]
                self._offsets[sample.index] += _count_character_starts(tokenizer.token_bytes(token))

        tops = (None if isinstance(item, int) else _top_logprobs(generation, item) for item in logprobs)
        return {
            "tokens": encoded_runs(map(tokenizer.token_text, tokens())),
            "token_logprobs": encoded_runs(None if isinstance(item, int) else item.logprob for item in logprobs),
            "top_logprobs": encoded_runs(tops, sample.logprobs_per_token),
            "text_offset": encoded_runs(offsets()),
        }


def _prompt_text(generation: Generation, source: PromptSource, sample: Sample) -> str:
    if isinstance(source, str):
        return source
    return generation.tokenizer.decode(sample.prompt_ids, skip_special_tokens=sample.sampling.stop.skip_special_tokens)


def _top_logprobs(generation: Generation, item: TokenLogprob) -> dict[str, float | None]:
    top: dict[str, float | None] = {}
    for token, logprob in item.top:
        # If two tokens have the same text, keep the likelier one.
        top.setdefault(generation.tokenizer.token_text(token), logprob)
    return top


def _count_character_starts(piece: bytes) -> int:
    """Counts the bytes that are not UTF-8 continuation bytes, since a token may hold part of a character."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)
