"""A real server with a gRPC port, called through the gateway's own stubs."""

import re
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1.health_pb2_grpc import HealthStub
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.support.server import Server, wait_until

SCHEDULER = "sglang.grpc.scheduler.SglangScheduler"
# With these flags, an endless request outlasts any test.
LONG_CONTEXT_FLAGS = ("--json-model-override-args", '{"max_position_embeddings": 131072}', "--max-total-tokens", 131072)


class Worker(Server):
    """Serves gRPC beside HTTP, unless it is given `--grpc-mode`."""

    def __init__(self, model, *flags, **options):
        chosen = {"--grpc-mode", "--grpc-port"} & set(flags)
        super().__init__(model, *flags, *(() if chosen else ("--grpc-port", 0)), **options)
        self.address = re.search(r'grpc://([^\s"]+)', "".join(self.log))[1]
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        self.channel = grpc.insecure_channel(self.address, options)
        self.stub = SglangSchedulerStub(self.channel)
        self.health = HealthStub(self.channel)

    def __exit__(self, *error):
        self.channel.close()
        super().__exit__(*error)

    def complete(self, *args, **fields):
        (response,) = self.stub.Generate(request(*args, **fields))
        return response.complete

    def running(self):
        return self.stub.GetLoads(pb.GetLoadsRequest()).aggregate.total_reqs

    def wait_for_log(self, text):
        wait_until(lambda: text in "".join(self.log))


def request(ids=(5, 6, 7), sampling=None, **fields):
    params = {"max_new_tokens": 4, "ignore_eos": True} | (sampling or {})
    return pb.GenerateRequest(tokenized={"input_ids": ids}, sampling_params=params, **fields)


def endless(**fields):
    return request(sampling={"max_new_tokens": None}, **fields)


@contextmanager
def ends_with(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code() == code and text in caught.value.details(), caught.value
