import signal
import socket
import subprocess

import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.ports import open_ports
from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError
from tests.api.grpc.worker import LONG_CONTEXT_FLAGS, SCHEDULER, Worker, endless, ends_with, request
from tests.support.server import TIMEOUT, Server, serve_command, wait_until

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def test_grpc_mode_with_keys(tiny_model, tmp_path):
    flags = ["--api-key", "client-secret", "--admin-api-key", "admin-secret"]
    with Worker(tiny_model, "--grpc-mode", *flags, "--kv-events-config", '{"publisher": "zmq"}') as worker:
        stub = worker.stub
        calls = {
            "client-secret": [
                lambda keys: next(stub.Generate(request(), metadata=keys)),
                lambda keys: next(stub.GetTokenizer(common.GetTokenizerRequest(), metadata=keys)),
                lambda keys: stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=keys),
                lambda keys: stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=keys),
                lambda keys: stub.GetLoads(pb.GetLoadsRequest(), metadata=keys),
            ],
            "admin-secret": [
                lambda keys: stub.Abort(pb.AbortRequest(), metadata=keys),
                lambda keys: stub.FlushCache(common.FlushCacheRequest(), metadata=keys),
                lambda keys: next(stub.SubscribeKvEvents(common.SubscribeKvEventsRequest(), metadata=keys)),
                lambda keys: stub.StartProfile(common.StartProfileRequest(output_dir=str(tmp_path)), metadata=keys),
                lambda keys: stub.StopProfile(common.StopProfileRequest(), metadata=keys),
            ],
        }
        for right, group in calls.items():
            for call in group:
                for wrong in [[], *([("authorization", f"Bearer {key}")] for key in ("", *calls) if key != right)]:
                    with ends_with(StatusCode.UNAUTHENTICATED):
                        call(wrong)
                assert "-secret" not in str(call([("authorization", f"Bearer {right}")]))
        assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
        assert worker.health.Check(HealthCheckRequest()).status == SERVING

        assert worker.metrics()("num_requests_total") == 1 and worker.http.get("/health").status_code == 200
        assert worker.http.post("/pause_generation").status_code == 401
        assert worker.http.post("/generate", headers={"authorization": "Bearer client-secret"}).status_code == 404
    log = "".join(worker.log)
    assert "ZMQ" in log and "-secret" not in log and worker.process.returncode == 0


def test_standard_health_knows_two_names(worker):
    assert worker.health.Check(HealthCheckRequest(service=SCHEDULER)).status == SERVING
    with ends_with(StatusCode.NOT_FOUND):
        worker.health.Check(HealthCheckRequest(service="other"))
    watch = worker.health.Watch(HealthCheckRequest(service="other"))
    assert next(watch).status == HealthCheckResponse.SERVICE_UNKNOWN
    watch.cancel()


def test_a_drain_lets_requests_finish_and_then_ends_every_stream(tiny_model):
    with Worker(tiny_model, "--grpc-mode") as worker:
        health = worker.health.Watch(HealthCheckRequest())
        events = worker.stub.SubscribeKvEvents(common.SubscribeKvEventsRequest())
        assert next(health).status == SERVING and next(events).HasField("snapshot")
        worker.post("/pause_generation", {"mode": "in_place"})
        calls = [worker.stub.Generate(request(sampling={"max_new_tokens": 200}, stream=flag)) for flag in (False, True)]
        wait_until(lambda: worker.running() == 2)
        worker.process.send_signal(signal.SIGTERM)
        for call in calls:
            assert [*call][-1].complete.completion_tokens == 200
        assert [response.status for response in health] == [NOT_SERVING]
        with ends_with(StatusCode.UNAVAILABLE, "shutting down"):
            list(events)
        assert worker.wait() == 0 and "Traceback" not in "".join(worker.log)


def test_a_second_signal_gives_every_client_a_status(tiny_model):
    with Worker(tiny_model, *LONG_CONTEXT_FLAGS, "--max-running-requests", 2, "--max-queued-requests", 1) as worker:
        calls = []
        for stream in (True, False, True):
            calls.append(worker.stub.Generate(endless(stream=stream)))
            wait_until(lambda: worker.running() == len(calls) and worker.load()["num_running_reqs"] == len(calls[:2]))
        with ends_with(StatusCode.UNAVAILABLE, "queue is full"):
            worker.complete()
        worker.process.send_signal(signal.SIGINT)
        wait_until(lambda: worker.health.Check(HealthCheckRequest()).status == NOT_SERVING)
        assert not worker.stub.HealthCheck(pb.HealthCheckRequest()).healthy and worker.running() == 3
        with ends_with(StatusCode.UNAVAILABLE, "shutting down"):
            worker.complete()
        worker.process.send_signal(signal.SIGINT)
        for call in calls:
            with ends_with(StatusCode.UNAVAILABLE, "shutting down"):
                list(call)
        assert worker.wait() == 0 and "Traceback" not in "".join(worker.log)


def test_a_client_that_stops_reading_stalls_neither_others_nor_the_exit(tiny_model):
    # These logprobs outgrow any flow-control window.
    scored = {"return_logprob": True, "token_ids_logprob": range(20000, 21024), "stream": True}
    with Worker(tiny_model) as worker:
        stalled = worker.stub.Generate(request(sampling={"max_new_tokens": 50, "n": 32}, **scored))
        next(stalled)
        worker.assert_healthy()
        for announcement in ("Shutting down", "Aborting"):
            worker.process.send_signal(signal.SIGTERM)
            worker.wait_for_log(announcement)
        worker.process.send_signal(signal.SIGTERM)
        assert worker.wait() == 0 and "Traceback" not in "".join(worker.log)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--port", 0, "--grpc-port"], "--grpc-port"),
        (["--grpc-mode", "--grpc-http-sidecar-port", 0, "--port"], "--port"),
        (["--grpc-mode", "--port", 0, "--grpc-http-sidecar-port"], "--grpc-http-sidecar-port"),
    ],
)
def test_a_busy_port_fails_in_one_line_before_the_model_is_read(worker, tmp_path, flags, named):
    command = serve_command(tmp_path, *flags, worker.address.rpartition(":")[2])
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"Cannot listen on {worker.address}" in line and f"another {named} " in line


def test_the_port_cannot_be_shared(worker):
    host, _, port = worker.address.rpartition(":")
    with pytest.raises(OSError, match="in use"):
        socket.create_server((host, int(port)), reuse_port=True)


@pytest.mark.parametrize(
    ("flags", "advice"), [({"grpc_port": 0}, "only one"), ({"port": 65535}, "--grpc-http-sidecar-port")]
)
def test_ports_that_make_no_sense_stop_the_launch(flags, advice):
    with pytest.raises(LaunchError, match=advice), open_ports(ServerArgs(grpc_mode=True, **flags)):
        pass


def test_a_server_without_a_grpc_port_imports_no_grpc(tiny_model):
    with Server(tiny_model, python_flags=["-X", "importtime"]) as server:
        imported = {line.split("|")[-1].strip() for line in server.log if line.startswith("import time:")}
    assert "starlette" in imported and not imported & {"grpc", "google.protobuf"}
