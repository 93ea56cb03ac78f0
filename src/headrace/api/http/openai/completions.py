"""`/v1/completions`."""

from collections import Counter
from collections.abc import Iterator

from starlette.types import ASGIApp

from headrace.api.http.http_request import HttpRequest
from headrace.api.http.openai.completions_request import CompletionRequest
from headrace.api.http.openai.reply import Fields, respond
from headrace.core.errors import InvalidRequestError
from headrace.core.sampling import TokenLogprob
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.json_runs import encoded_runs
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.call import Source
from headrace.service.protocol.limits import MAX_SAMPLES, check_limit


async def completions(incoming: HttpRequest) -> ASGIApp:
    request = await incoming.json(CompletionRequest)
    if request.echo:
        incoming.service.check_has_text("echo")
    sources, batch = await incoming.work(request.sources)
    check_limit("prompt", len(sources), MAX_SAMPLES, "prompts")
    logprobs = request.logprob_request()
    if logprobs.start == 0 and incoming.service.args.disaggregation_mode == "decode":
        raise InvalidRequestError("A decode worker has no logprobs for `echo`. Use /generate.", "echo")
    call = request.to_call(await incoming.work(lambda: request.prompts(sources, logprobs)), chat=False, batch=batch)
    names = {"text": "prompt", "input_ids": "prompt", "top_logprobs_num": "logprobs", "return_logprob": "logprobs"}
    writer = _CompletionWriter(sources if request.echo else None, logprobs.enabled)
    return await respond(incoming.service, request, call, writer, names)


class _CompletionWriter:
    whole_object = chunk_object = "text_completion"

    def __init__(self, echoed: list[Source] | None, with_logprobs: bool) -> None:
        self._echoed = echoed
        self._with_logprobs = with_logprobs
        self._offsets: Counter[int] = Counter()

    def chunk(self, generation: Generation, delta: Delta) -> tuple[Fields, bool]:
        return self.whole(generation, delta), bool(delta.text)

    def whole(self, generation: Generation, delta: Delta) -> Fields:
        choice, text = delta.choice, delta.text
        scores: list[TokenLogprob | int] = [*delta.logprobs]
        if self._echoed is not None and delta.first:
            text = _prompt_text(generation, self._echoed[choice.prompt_index], choice) + text
            scores = [*choice.prompt_ids[:1], *choice.prompt_logprobs, *scores]
        return {"text": text, "logprobs": self._logprobs(generation, choice, scores) if self._with_logprobs else None}

    def _logprobs(self, generation: Generation, choice: Sample, scores: list[TokenLogprob | int]) -> Fields:
        """A bare token stands for the first of a prompt, which has no score."""
        tokenizer = generation.tokenizer

        def tokens() -> Iterator[int]:
            return (score if isinstance(score, int) else score.token for score in scores)

        def offsets() -> Iterator[int]:
            for token in tokens():
                yield self._offsets[choice.index]
                self._offsets[choice.index] += _characters_begun(tokenizer.token_bytes(token))

        tops = (None if isinstance(score, int) else _top(generation, score) for score in scores)
        return {
            "tokens": encoded_runs(map(tokenizer.token_text, tokens())),
            "token_logprobs": encoded_runs(None if isinstance(score, int) else score.logprob for score in scores),
            "top_logprobs": encoded_runs(tops, choice.scores_per_token),
            "text_offset": encoded_runs(offsets()),
        }


def _prompt_text(generation: Generation, source: Source, choice: Sample) -> str:
    if isinstance(source, str):
        return source
    return generation.tokenizer.decode(choice.prompt_ids, skip_special_tokens=choice.sampling.stop.skip_special_tokens)


def _top(generation: Generation, score: TokenLogprob) -> dict[str, float]:
    top: dict[str, float] = {}
    for token, logprob in score.top:
        # Of two tokens that read alike, the likelier stays.
        top.setdefault(generation.tokenizer.token_text(token), logprob)
    return top


def _characters_begun(piece: bytes) -> int:
    """A token may hold part of a character; UTF-8 marks the bytes that only continue one."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)
