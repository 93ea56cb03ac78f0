"""`Generate`: token ids in, and token ids out."""

from collections.abc import Sequence
from typing import Final

from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc.generate_request import scores_only, to_call
from headrace.api.grpc.rpc import Rpc, StatusError
from headrace.core.errors import ConstraintError, InvalidRequestError, RequestError
from headrace.core.messages import ReachedLength, Stopped
from headrace.core.sampling import LogprobOptions, TokenLogprob
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.protocol.parsing import renamed

# The gateway then blames the request and not the worker, and does not try again.
_CONSTRAINT_TRAILERS: Final = (("smg-constraint-failed", "engine"),)


async def generate(rpc: Rpc, request: pb.GenerateRequest) -> None:
    vocab_size = rpc.service.info.model.vocab_size
    call = await rpc.service.workers.run(lambda: to_call(request, vocab_size), rpc.request_bytes // 16, parses=True)
    if call.placement.bootstrap_host:
        # Until the headers come, a gateway cannot abort this half, even when its twin has failed.
        await rpc.context.send_initial_metadata(())
    try:
        with await rpc.service.submit(call) as generation:
            await _send(rpc, generation, _Replies(generation, scores_only(request)))
    except ConstraintError as error:
        raise StatusError(StatusCode.FAILED_PRECONDITION, error.message, _CONSTRAINT_TRAILERS) from None
    except InvalidRequestError as error:
        raise renamed(error, {"image_data": "mm_inputs"}) from None


async def _send(rpc: Rpc, generation: Generation, replies: "_Replies") -> None:
    if not generation.stream:
        for delta in await generation.result():
            await rpc.write(await generation.word([delta], replies.whole))
        return
    while deltas := await generation.read():
        for message in await generation.word(deltas, replies.streamed):
            if isinstance(message, RequestError):
                raise message
            await rpc.write(message)


class _Replies:
    def __init__(self, generation: Generation, hide_output: bool) -> None:
        self._request_id = generation.names[0]
        self._hide_output = hide_output
        self._named_so_far: dict[int, list[TokenLogprob]] = {}

    def whole(self, deltas: list[Delta]) -> pb.GenerateResponse:
        (delta,) = deltas
        return self._complete(delta, delta.logprobs)

    def streamed(self, deltas: list[Delta]) -> list[pb.GenerateResponse | RequestError]:
        """A failure comes last, so that every token made before it is sent."""
        messages: list[pb.GenerateResponse | RequestError] = []
        failures: list[RequestError] = []
        for delta in deltas:
            choice, scores = delta.choice, self._gather_named(delta)
            if failure := choice.failure:
                failures.append(failure)
            if delta.tokens or not failure:
                messages.append(self._chunk(delta))
            if choice.ending and not failure:
                messages.append(self._complete(delta, scores))
        return messages + failures

    def _gather_named(self, delta: Delta) -> list[TokenLogprob]:
        named = self._named_so_far.setdefault(delta.choice.index, [])
        named += (score for score in delta.logprobs if score.packed_asked)
        return named

    def _chunk(self, delta: Delta) -> pb.GenerateResponse:
        response = pb.GenerateResponse(request_id=self._request_id)
        self._fill(response.chunk, delta, delta.logprobs)
        response.chunk.token_ids.extend([] if self._hide_output else delta.tokens)
        return response

    def _complete(self, delta: Delta, named: list[TokenLogprob]) -> pb.GenerateResponse:
        """As in SGLang, a stream's `complete` repeats its last chunk, but has every row of named tokens' scores."""
        response = pb.GenerateResponse(request_id=self._request_id)
        self._fill(response.complete, delta, named)
        response.complete.output_ids.extend([] if self._hide_output else delta.tokens)
        _fill_ending(response.complete, delta.choice)
        return response

    def _fill(
        self, message: pb.GenerateStreamChunk | pb.GenerateComplete, delta: Delta, named: list[TokenLogprob]
    ) -> None:
        """The fields that a chunk and a `complete` share."""
        choice = delta.choice
        message.index = choice.index
        message.prompt_tokens = len(choice.prompt_ids)
        message.cached_tokens = choice.cached_tokens
        message.completion_tokens = 0 if self._hide_output else choice.completion_tokens
        message.reasoning_tokens = 0 if self._hide_output else choice.reasoning_tokens
        options = choice.request.logprobs if choice.request else None
        if options is None:
            return
        _fill_output_logprobs(message.output_logprobs, [] if self._hide_output else delta.logprobs, named, options)
        if delta.first and options.prompt_start is not None:
            _fill_input_logprobs(message.input_logprobs, choice, options.prompt_start, options)


def _fill_ending(complete: pb.GenerateComplete, choice: Sample) -> None:
    assert choice.ending is not None
    reason = choice.ending.reason
    if not isinstance(reason, Stopped):
        complete.finish_reason = "length" if isinstance(reason, ReachedLength) else "abort"
    elif isinstance(reason.matched, int):
        complete.finish_reason, complete.matched_token_id = "stop", reason.matched
    else:
        complete.finish_reason, complete.matched_stop_str = "stop", reason.matched.pattern


def _fill_output_logprobs(
    message: pb.OutputLogProbs, scores: list[TokenLogprob], named: list[TokenLogprob], options: LogprobOptions
) -> None:
    message.token_logprobs.extend([score.logprob for score in scores])
    message.token_ids.extend([score.token for score in scores])
    if options.top:
        message.top_logprobs.extend(_top(score.top) for score in scores)
    if options.token_ids:
        message.token_ids_logprobs.extend(
            pb.TopLogProbs(token_ids=options.token_ids, values=score.asked) for score in named
        )


def _fill_input_logprobs(message: pb.InputLogProbs, choice: Sample, start: int, options: LogprobOptions) -> None:
    """The position that the scores start from has none of its own."""
    scores = choice.prompt_logprobs
    message.token_ids.extend([choice.prompt_ids[start], *(score.token for score in scores)])
    message.token_logprobs.add()
    for score in scores:
        message.token_logprobs.add(value=score.logprob)
    if options.top:
        message.top_logprobs.add()
        message.top_logprobs.extend(_top(score.top) for score in scores)


def _top(pairs: Sequence[tuple[int, float]]) -> pb.TopLogProbs:
    return pb.TopLogProbs(token_ids=[token for token, _ in pairs], values=[logprob for _, logprob in pairs])
