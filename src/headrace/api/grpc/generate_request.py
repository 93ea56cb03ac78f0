"""Converts a `GenerateRequest` message to a `Call`."""

from typing import Any, Final

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.grpc.images import images_of
from headrace.api.grpc.token_ids import id_list
from headrace.core.errors import InvalidRequestError
from headrace.service.protocol import limits
from headrace.service.protocol.call import AdapterSelector, Call, LogprobRequest, Prompt, RoutingFields
from headrace.service.protocol.limits import check_limit
from headrace.service.protocol.parsing import whole_numbers
from headrace.service.protocol.unimplemented_fields import unsupported

_CUSTOM_PARAMS_BYTES: Final = 1 << 16
_UNSUPPORTED: Final = ("input_embeds", "return_hidden_states")
# These sampling fields are copied as they are, under the same name.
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


def logprobs_only(request: pb.GenerateRequest) -> bool:
    """Whether the request wants no output, only the logprobs of given token ids at the position after the prompt."""
    params = request.sampling_params
    no_output = params.HasField("max_new_tokens") and not params.max_new_tokens
    return no_output and request.return_logprob and bool(request.token_ids_logprob)


def to_call(request: pb.GenerateRequest, vocab_size: int) -> Call:
    _reject_unsupported(request)
    _check_sizes(request, vocab_size)
    params, processor = request.sampling_params, request.custom_logit_processor or None
    if logprobs_only(request):
        # The engine computes `token_ids_logprob` only at a position where it samples a token, so ask for one token. The
        # reply leaves that token out.
        params, processor = pb.SamplingParams(max_new_tokens=1, ignore_eos=True, n=params.n), ""
    logprobs = LogprobRequest(
        enabled=request.return_logprob,
        top=request.top_logprobs_num,
        token_ids=tuple(request.token_ids_logprob),
        start=request.logprob_start_len,
    )
    prompt = Prompt(
        source=id_list(request.tokenized.input_ids),
        sampling=_sampling(params) | {"custom_logit_processor": processor},
        logprobs=logprobs,
        require_reasoning=request.require_reasoning,
        images=images_of(request.mm_inputs),
    )
    return Call(
        prompts=[prompt],
        rid=request.request_id or None,
        stream=request.stream,
        default_max_tokens=None,
        adapter=AdapterSelector(lora_id=request.lora_id),
        routing=_routing_fields(request),
    )


def _routing_fields(request: pb.GenerateRequest) -> RoutingFields:
    rank = request.data_parallel_rank if request.HasField("data_parallel_rank") else None
    routing = RoutingFields(data_parallel_rank=rank)
    if (bootstrap := request.disaggregated_params).ByteSize():
        routing.bootstrap_host, routing.bootstrap_room = bootstrap.bootstrap_host, bootstrap.bootstrap_room
        routing.bootstrap_port = bootstrap.bootstrap_port or None
    return routing


def _reject_unsupported(request: pb.GenerateRequest) -> None:
    for name in _UNSUPPORTED:
        value = getattr(request, name)
        if value.ByteSize() if isinstance(value, Message) else value:
            raise unsupported(name)


def _check_sizes(request: pb.GenerateRequest, vocab_size: int) -> None:
    """Checks the lengths of the message's lists, before any is copied into Python objects.

    An item can take one byte on the wire and forty in Python, so even a modest message could use a lot of memory.
    """
    params = request.sampling_params
    check_limit("input_ids", len(request.tokenized.input_ids), limits.MAX_LIST_ITEMS, "tokens")
    check_limit("token_ids_logprob", len(request.token_ids_logprob), limits.MAX_LOGPROBS_PER_TOKEN, "ids")
    check_limit("stop", len(params.stop), limits.MAX_STOPS, "strings")
    check_limit("stop_token_ids", len(params.stop_token_ids), vocab_size, "ids")
    check_limit("logit_bias", len(params.logit_bias), vocab_size, "tokens")
    check_limit("custom_params", params.custom_params.ByteSize(), _CUSTOM_PARAMS_BYTES, "bytes")


def _sampling(params: pb.SamplingParams) -> dict[str, Any]:
    """Returns the message's sampling fields as the `sampling_params` dict of `/generate`.

    Protobuf cannot tell zero from unset in most of these fields. Where zero is not a valid value, as for `top_p`, it is
    replaced with the value that turns the setting off.
    """
    bias = params.logit_bias
    sampling = {name: getattr(params, name) for name in _PLAIN_SAMPLING} | {
        "top_p": params.top_p or 1.0,
        "top_k": params.top_k or -1,
        "repetition_penalty": params.repetition_penalty or 1.0,
        "n": params.n or 1,
        "stream_interval": params.stream_interval or None,
        "stop": list(params.stop) or None,
        "stop_token_ids": list(params.stop_token_ids) or None,
        # `dict(bias)` would copy the map in one long C call, holding the GIL throughout.
        "logit_bias": {key: bias[key] for key in bias} or None,
        "custom_params": _custom_params(params),
    }
    if params.HasField("max_new_tokens"):
        sampling["max_new_tokens"] = params.max_new_tokens
    if kind := params.WhichOneof("constraint"):
        sampling[kind.removesuffix("_grammar")] = getattr(params, kind)
    return sampling


def _custom_params(params: pb.SamplingParams) -> dict[str, Any] | None:
    try:
        fields = MessageToDict(params.custom_params)
    except ValueError:
        raise InvalidRequestError("`custom_params` holds a number that is not finite.", "custom_params") from None
    return whole_numbers(fields) or None  # A protobuf `Struct` holds every number as a float.
