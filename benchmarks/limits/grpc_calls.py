"""gRPC calls of a given size."""

import socket
from typing import Any, Final

import grpc
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from benchmarks.limits.probe import TIMEOUT_SECONDS, Exchange
from benchmarks.limits.requests import Work

_GENERATE: Final = "/sglang.grpc.scheduler.SglangScheduler/Generate"
_OPTIONS: Final = (("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1))
_STATUSES: Final = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
    grpc.StatusCode.UNAVAILABLE: 503,
}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


_PORT: Final = _free_port()
FLAGS: Final = ("--grpc-port", _PORT)


def generate(input_ids: list[int] | None = None, **params: Any) -> Work:
    return _sending(_request(input_ids, **params).SerializeToString())


def padded(size: int) -> Work:
    """A small call in a message of `size` bytes. No server reads `original_text`."""
    request = _request()
    request.tokenized.original_text = "x" * size
    request.tokenized.original_text = "x" * (2 * size - request.ByteSize())
    return _sending(request.SerializeToString())


def filled(**fields: Any) -> Work:
    """A small call with more values in `fields`."""
    return _sending(_request().SerializeToString() + pb.GenerateRequest(**fields).SerializeToString())


def _request(input_ids: list[int] | None = None, **params: Any) -> pb.GenerateRequest:
    sampling = pb.SamplingParams(max_new_tokens=1, ignore_eos=True, **params)
    return pb.GenerateRequest(tokenized={"input_ids": input_ids or [5]}, sampling_params=sampling, logprob_start_len=-1)


def _sending(message: bytes) -> Work:
    def send(_: str) -> Exchange:
        with grpc.insecure_channel(f"127.0.0.1:{_PORT}", _OPTIONS) as channel:
            call: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(_GENERATE)
            try:
                replies = call(message, timeout=TIMEOUT_SECONDS, wait_for_ready=True)
                return Exchange(200, len(message) + sum(map(len, replies)))
            except grpc.RpcError as error:
                return Exchange(_STATUSES.get(error.code(), 500), len(message), str(error.details()).encode()[:300])

    return send
