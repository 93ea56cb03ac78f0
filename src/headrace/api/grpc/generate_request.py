"""From a `GenerateRequest` to a `Call`."""

from collections.abc import Sized
from typing import Any, Final

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.core.errors import InvalidRequestError
from headrace.service.call import Call, LogprobRequest, Prompt
from headrace.service.limits import MAX_BODY_COMMAS, check_limit

_UNSUPPORTED: Final = (
    "mm_inputs",
    "input_embeds",
    "return_hidden_states",
    "disaggregated_params",
    "custom_logit_processor",
    "lora_id",
    "data_parallel_rank",
)
_PLAIN_SAMPLING: Final = (
    "temperature",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "min_new_tokens",
    "ignore_eos",
    "no_stop_trim",
    "skip_special_tokens",
)


def scores_only(request: pb.GenerateRequest) -> bool:
    """It asks for no output, but for the scores of named tokens in the place after the prompt."""
    params = request.sampling_params
    no_output = params.HasField("max_new_tokens") and not params.max_new_tokens
    return no_output and request.return_logprob and bool(request.token_ids_logprob)


def to_call(request: pb.GenerateRequest) -> Call:
    _check(request)
    params = request.sampling_params
    if scores_only(request):
        # Scores come with a drawn token, which the reply leaves out.
        params = pb.SamplingParams(max_new_tokens=1, ignore_eos=True, n=params.n)
    logprobs = LogprobRequest(
        enabled=request.return_logprob,
        top=request.top_logprobs_num,
        token_ids=tuple(request.token_ids_logprob),
        start=request.logprob_start_len,
    )
    prompt = Prompt(source=list(request.tokenized.input_ids), sampling=_sampling(params), logprobs=logprobs)
    return Call(prompts=[prompt], rid=request.request_id or None, stream=request.stream, default_max_tokens=None)


def _check(request: pb.GenerateRequest) -> None:
    params = request.sampling_params
    asked = {name: getattr(request, name) for name in _UNSUPPORTED} | {"custom_params": params.custom_params}
    for name, value in asked.items():
        if value.ByteSize() if hasattr(value, "ByteSize") else value:
            raise InvalidRequestError(f"`{name}` asks for something that this server does not support.", name)
    # An item can take one byte on the wire, and forty once it is read.
    lists: dict[str, Sized] = {
        "input_ids": request.tokenized.input_ids,
        "token_ids_logprob": request.token_ids_logprob,
        "stop": params.stop,
        "stop_token_ids": params.stop_token_ids,
        "logit_bias": params.logit_bias,
    }
    for name, items in lists.items():
        check_limit(name, len(items), MAX_BODY_COMMAS, "items")


def _sampling(params: pb.SamplingParams) -> dict[str, Any]:
    """The wire cannot tell zero from unset, so a zero that would be invalid means the neutral value."""
    sampling = {name: getattr(params, name) for name in _PLAIN_SAMPLING} | {
        "top_p": params.top_p or 1.0,
        "top_k": params.top_k or -1,
        "repetition_penalty": params.repetition_penalty or 1.0,
        "n": params.n or 1,
        "stream_interval": params.stream_interval or None,
        "stop": list(params.stop) or None,
        "stop_token_ids": list(params.stop_token_ids) or None,
        "logit_bias": dict(params.logit_bias) or None,
    }
    if params.HasField("max_new_tokens"):
        sampling["max_new_tokens"] = params.max_new_tokens
    if kind := params.WhichOneof("constraint"):
        sampling[kind.removesuffix("_grammar")] = getattr(params, kind)
    return sampling
