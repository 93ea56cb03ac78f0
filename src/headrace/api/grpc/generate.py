"""The `Generate` gRPC method, which takes a prompt as token ids and returns the generated token ids."""

from collections.abc import Sequence
from typing import Final

from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc.generate_request import logprobs_only, to_call
from headrace.api.grpc.rpc import Rpc, StatusError
from headrace.core.errors import ConstraintError, InvalidRequestError, RequestError
from headrace.core.messages import ReachedLength, Stopped
from headrace.core.sampling import LogprobOptions, TokenLogprob
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Delta, Sample
from headrace.service.resources.workers import InputSize

# This trailing metadata tells the gateway that the request's grammar failed. The gateway then blames the request
# instead of this worker, and does not retry.
_CONSTRAINT_TRAILERS: Final = (("smg-constraint-failed", "engine"),)


async def generate(rpc: Rpc, request: pb.GenerateRequest) -> None:
    vocab_size = rpc.service.info.model.vocab_size
    size = InputSize(cheap_values=rpc.request_bytes)
    call = await rpc.service.workers.run(lambda: to_call(request, vocab_size), size, ahead_of_tokenizing=True)
    if call.routing.bootstrap_host:
        # With prefill/decode disaggregation, the gateway must be able to abort this request when its peer request on
        # the other worker fails. The gateway can abort only after it has the response headers, so they are sent at
        # once.
        await rpc.context.send_initial_metadata(())
    try:
        with await rpc.service.submit(call) as generation:
            await _send(rpc, generation, _ResponseBuilder(generation, logprobs_only(request)))
    except ConstraintError as error:
        raise StatusError(StatusCode.FAILED_PRECONDITION, error.message, _CONSTRAINT_TRAILERS) from None
    except InvalidRequestError as error:
        raise error.with_field_names({"image_data": "mm_inputs"}) from None


async def _send(rpc: Rpc, generation: Generation, replies: "_ResponseBuilder") -> None:
    if not generation.stream:
        for delta in await generation.result():
            await rpc.write(await generation.format_deltas([delta], replies.full))
        return
    while deltas := await generation.read():
        for message in await generation.format_deltas(deltas, replies.streamed):
            if isinstance(message, RequestError):
                raise message
            await rpc.write(message)


class _ResponseBuilder:
    """Formats deltas as `GenerateResponse` messages. A delta is one sample's output since the last read.

    A `GenerateResponse` holds either a `chunk` or a `complete`. A stream sends a `chunk` for each delta, and a
    `complete` when a sample finishes. A request that is not streamed gets only the `complete` of each sample.

    A request that wants only logprobs still has to sample one token (see `to_call`). `hide_output` leaves that token
    out of the reply.
    """

    def __init__(self, generation: Generation, hide_output: bool) -> None:
        self._request_id = generation.all_ids[0]
        self._hide_output = hide_output
        self._token_ids_logprobs: dict[int, list[TokenLogprob]] = {}

    def full(self, deltas: list[Delta]) -> pb.GenerateResponse:
        (delta,) = deltas
        return self._complete(delta, delta.logprobs)

    def streamed(self, deltas: list[Delta]) -> list[pb.GenerateResponse | RequestError]:
        """Returns the messages for these deltas, followed by an error for each sample that failed.

        Raising an error ends the stream, so the errors come last and every generated token is sent before them.
        """
        messages: list[pb.GenerateResponse | RequestError] = []
        failures: list[RequestError] = []
        for delta in deltas:
            sample, logprobs = delta.sample, self._gather_token_ids_logprobs(delta)
            if failure := sample.failure:
                failures.append(failure)
            if delta.tokens or not failure:
                messages.append(self._chunk(delta))
            if sample.finish_info and not failure:
                messages.append(self._complete(delta, logprobs))
        return messages + failures

    def _gather_token_ids_logprobs(self, delta: Delta) -> list[TokenLogprob]:
        """Collects the logprobs that `token_ids_logprob` asked for, and returns all of the sample's so far."""
        token_ids_logprobs = self._token_ids_logprobs.setdefault(delta.sample.index, [])
        token_ids_logprobs += (item for item in delta.logprobs if item.packed_asked)
        return token_ids_logprobs

    def _chunk(self, delta: Delta) -> pb.GenerateResponse:
        response = pb.GenerateResponse(request_id=self._request_id)
        self._fill(response.chunk, delta, delta.logprobs)
        response.chunk.token_ids.extend([] if self._hide_output else delta.tokens)
        return response

    def _complete(self, delta: Delta, token_ids_logprobs: list[TokenLogprob]) -> pb.GenerateResponse:
        """Returns the `complete` message that ends a sample.

        As in SGLang, a stream's `complete` repeats the tokens of the last chunk only, but its `token_ids_logprobs`
        cover the whole output.
        """
        response = pb.GenerateResponse(request_id=self._request_id)
        self._fill(response.complete, delta, token_ids_logprobs)
        response.complete.output_ids.extend([] if self._hide_output else delta.tokens)
        _fill_finish_reason(response.complete, delta.sample)
        return response

    def _fill(
        self,
        message: pb.GenerateStreamChunk | pb.GenerateComplete,
        delta: Delta,
        token_ids_logprobs: list[TokenLogprob],
    ) -> None:
        """Sets the fields that a chunk and a `complete` share."""
        sample = delta.sample
        message.index = sample.index
        message.prompt_tokens = len(sample.prompt_ids)
        message.cached_tokens = sample.cached_tokens
        message.completion_tokens = 0 if self._hide_output else sample.completion_tokens
        message.reasoning_tokens = 0 if self._hide_output else sample.reasoning_tokens
        options = sample.request.logprobs if sample.request else None
        if options is None:
            return
        _fill_output_logprobs(
            message.output_logprobs, [] if self._hide_output else delta.logprobs, token_ids_logprobs, options
        )
        if delta.first and options.prompt_start is not None:
            _fill_input_logprobs(message.input_logprobs, sample, options.prompt_start, options)


def _fill_finish_reason(complete: pb.GenerateComplete, sample: Sample) -> None:
    assert sample.finish_info is not None
    reason = sample.finish_info.reason
    if violation := sample.violation:  # A `complete` has no field for an error.
        complete.finish_reason, complete.matched_stop_str = "abort", violation.message
    elif not isinstance(reason, Stopped):
        complete.finish_reason = "length" if isinstance(reason, ReachedLength) else "abort"
    elif isinstance(reason.matched, int):
        complete.finish_reason, complete.matched_token_id = "stop", reason.matched
    else:
        complete.finish_reason, complete.matched_stop_str = "stop", reason.matched.pattern


def _fill_output_logprobs(
    message: pb.OutputLogProbs,
    logprobs: list[TokenLogprob],
    token_ids_logprobs: list[TokenLogprob],
    options: LogprobOptions,
) -> None:
    message.token_logprobs.extend([item.logprob for item in logprobs])
    message.token_ids.extend([item.token for item in logprobs])
    if options.top:
        message.top_logprobs.extend(_top(item.top) for item in logprobs)
    if options.token_ids:
        message.token_ids_logprobs.extend(
            pb.TopLogProbs(token_ids=options.token_ids, values=item.asked) for item in token_ids_logprobs
        )


def _fill_input_logprobs(message: pb.InputLogProbs, sample: Sample, start: int, options: LogprobOptions) -> None:
    """Fills in the logprobs of the prompt's tokens from position `start` on.

    The token at `start` gets an empty entry, because the engine's logprobs begin with the next token.
    """
    logprobs = sample.prompt_logprobs
    message.token_ids.extend([sample.prompt_ids[start], *(item.token for item in logprobs)])
    message.token_logprobs.add()
    for item in logprobs:
        message.token_logprobs.add(value=item.logprob)
    if options.top:
        message.top_logprobs.add()
        message.top_logprobs.extend(_top(item.top) for item in logprobs)


def _top(pairs: Sequence[tuple[int, float]]) -> pb.TopLogProbs:
    return pb.TopLogProbs(token_ids=[token for token, _ in pairs], values=[logprob for _, logprob in pairs])
