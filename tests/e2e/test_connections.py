"""Clients that send too much, too slowly or nothing at all, over plain sockets."""

import http.client
import json
import resource
import select
import signal
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api import body_budget
from headrace.api.http.connection import protocol
from tests.api.grpc.worker import LONG_CONTEXT_FLAGS, SCHEDULER, Worker, endless, ends_with, request
from tests.support import tight_server
from tests.support.server import TIMEOUT, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
SHORT = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}


def head(length, more=b""):
    return b"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n%b\r\n" % (length, more)


def post(body):
    content = json.dumps(body).encode()
    return head(len(content)) + content


def status_of(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    response.read()
    return response.status


def until_closed(client):
    return client.makefile("rb").read()


@pytest.fixture(scope="module")
def tight_worker(tiny_model):
    """A server with 1,024 files, 4 MiB for buffers, and deadlines that no test waits for."""
    patient = {"http.connection.protocol.HEAD_SECONDS": 3600, "http.body.receive.BODY_TIMEOUT_SECONDS": 3600}
    settings = patient | {"http.connection.tracker.MAX_BUFFERED_BYTES": 4 << 20}
    with Worker(tiny_model, *LONG_CONTEXT_FLAGS, python_flags=tight_server.python_flags(settings)) as worker:
        yield worker


@pytest.fixture(scope="module")
def short_timeouts_worker(tiny_model):
    deadlines = [
        *(f"http.connection.protocol.{name}_SECONDS" for name in ("HEAD", "UNREAD")),
        "http.body.receive.BODY_TIMEOUT_SECONDS",
        *(f"grpc.rpc.{name}_SECONDS" for name in ("MESSAGE", "SLOW_MESSAGE", "UNREAD")),
    ]
    with Worker(
        tiny_model, *LONG_CONTEXT_FLAGS, python_flags=tight_server.python_flags(dict.fromkeys(deadlines, 2))
    ) as worker:
        yield worker


@pytest.fixture
def tight(tight_worker):
    yield tight_worker
    tight_worker.assert_healthy()


@pytest.fixture
def short_timeouts(short_timeouts_worker):
    yield short_timeouts_worker
    short_timeouts_worker.assert_healthy()


@pytest.fixture
def dial():
    """Opens sockets. List it after the server's fixture, so that they close before the server is checked."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with ExitStack() as stack:

        def dial(server, data=b"", url=None):
            port = urlsplit(url or server.url).port
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT))
            client.sendall(data)
            return client

        yield dial


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"GET /health HTTP/1.1\r\ncookie: " + b"a" * (30 << 20) + b"\r\n\r\n",
        lambda: b"GET /health HTTP/1.1\r\ncookie: " + b"a" * protocol.MAX_HEAD_BYTES,
        lambda: b"GET /health?" + b"a" * protocol.MAX_HEAD_BYTES,
        lambda: b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * (protocol.MAX_HEADERS + 1) + b"\r\n",
        lambda: b"POST /generate HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\na: " + b"a" * (1 << 20),
    ],
    ids=["cookie", "unfinished", "url", "count", "trailer"],
)
def test_oversized_headers_get_431(tight, dial, make):
    assert until_closed(dial(tight, make())).startswith(b"HTTP/1.1 431 ")


def test_headers_at_the_limit_are_served_again_and_again(tight, dial):
    largest = b"GET /health HTTP/1.1\r\ncookie: ".ljust(protocol.MAX_HEAD_BYTES - 4, b"a") + b"\r\n\r\n"
    client = dial(tight)
    for _ in range(3):
        client.sendall(largest)
        assert status_of(client) == 200


def test_a_refusal_reaches_a_client_that_sends_its_whole_body_first(tight, dial):
    assert status_of(dial(tight, head(40 << 20, b"connection: close\r\n") + bytes(40 << 20))) == 413


def test_a_body_in_chunks_of_one_byte_is_served_or_skipped(tight, dial):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in json.dumps(SHORT).encode().rjust(100_000)) + b"0\r\n\r\n"
    client = dial(tight)
    for path, status in [(b"/generate", 200), (b"/unknown", 404), (b"/generate", 200)]:
        client.sendall(b"POST %b HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n%b" % (path, chunks))
        assert status_of(client) == status


def test_more_stalled_clients_than_files_leave_the_server_answering(tight, dial):
    with tight.stream(**ENDLESS) as frames:
        tight.process.send_signal(signal.SIGSTOP)  # They then all arrive at once.
        try:
            for number in range(1100):
                dial(tight, [b"", HEALTH[:25], head(100) + b"{"][number % 3])
        finally:
            tight.process.send_signal(signal.SIGCONT)
        assert [status_of(dial(tight, data)) for data in (HEALTH, post(SHORT))] == [200, 200]
        tight.wait_for_log("Closed the longest silent connection")
        assert next(frames) and tight.running() == 1


def test_stalled_grpc_connections_leave_files_for_http(tight, dial):
    for _ in range(1100):
        dial(tight, url=f"grpc://{tight.address}")
    assert status_of(dial(tight, HEALTH)) == 200


def test_probes_are_answered_when_requests_take_every_connection(tight, dial):
    tight.post("/pause_generation", {"mode": "in_place"})
    clients = []
    try:
        while tight.load()["num_waiting_reqs"] < 600:
            waiting = tight.load()["num_waiting_reqs"]
            for _ in range(100):
                dial(tight, post(SHORT))
            wait_until(lambda count=waiting + 100: tight.load()["num_waiting_reqs"] == count)
        clients = [dial(tight, post(SHORT)) for _ in range(60)]
        assert (status_of(clients[-1]), status_of(dial(tight, HEALTH))) == (503, 200)
    finally:
        for client in clients:
            client.close()
        wait_until(lambda: tight.post("/continue_generation", {}).status_code == 200)


def test_stalled_uploads_share_one_budget_and_are_evicted(tight, dial):
    size = 30_000_000
    stalled = [dial(tight, head(size) + b"{" * 1000) for _ in range(40)]
    assert status_of(dial(tight, post(SHORT))) == 200
    unanswered = set(stalled)
    while len(unanswered) > body_budget.MAX_UNPARSED_BYTES // size:
        poller = select.poll()
        for client in unanswered:
            poller.register(client, select.POLLIN)
        ready = dict(poller.poll(TIMEOUT * 1000))
        assert ready
        for client in [client for client in unanswered if client.fileno() in ready]:
            assert status_of(client) == 503
            unanswered.remove(client)
    assert tight.post("/generate", SHORT | {"padding": " " * size}).status_code == 200
    tight.wait_for_log("Dropped a stalled upload")


def test_buffers_share_one_budget_and_the_largest_stalled_one_goes_first(tight, dial):
    small, largest = dial(tight, HEALTH[:25]), dial(tight, b"GET /health HTTP/1.1\r\ncookie: " + b"a" * 60_000)
    for _ in range(100):
        dial(tight, b"GET /health HTTP/1.1\r\ncookie: " + b"a" * 50_000)
    assert until_closed(largest) == b""
    small.sendall(HEALTH[25:])
    assert status_of(small) == 200
    tight.wait_for_log("because buffers take over 4 MiB")


def test_a_pipeline_is_answered_in_order_up_to_its_limit(tight, dial):
    replies = until_closed(dial(tight, post(SHORT) + HEALTH * 10_000))
    assert replies.count(b"HTTP/1.1 200 ") == 1 + protocol.MAX_PIPELINED
    assert replies.index(b"output_ids") < replies.index(b"content-length: 0") and b"connection: close" in replies


def test_leaving_aborts_the_running_request_of_a_pipeline(tight, dial):
    client = dial(tight, post(ENDLESS) + HEALTH)
    wait_until(lambda: tight.running() == 1)
    client.close()
    wait_until(lambda: tight.running() == 0)


def test_silent_and_half_sent_requests_time_out(short_timeouts, dial):
    sent = [b"", b"\r\n", HEALTH[:25], HEALTH + HEALTH[:25], head(100) + b"{", head(40 << 20) + b"{"]
    clients = [dial(short_timeouts, data) for data in sent]
    statuses = [[part[:3] for part in until_closed(client).split(b"HTTP/1.1 ")[1:]] for client in clients]
    assert statuses == [[], [], [b"408"], [b"200", b"408"], [b"408"], [b"413"]]
    short_timeouts.wait_for_log("sent no whole request")
    short_timeouts.wait_for_log("body had stopped arriving")


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\ncookie: ", head(1 << 20)], ids=["headers", "body"])
def test_a_trickle_times_out(short_timeouts, dial, start):
    client = dial(short_timeouts, start)
    poller = select.poll()
    poller.register(client, select.POLLIN)
    while not poller.poll(100):
        client.send(b"a")
    assert client.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_never_reads_loses_its_request(short_timeouts, dial):
    dial(short_timeouts, post(ENDLESS | {"stream": True, "return_logprob": True, "top_logprobs_num": 20}))
    short_timeouts.wait_for_log("Closed a connection whose client had read nothing")
    wait_until(lambda: short_timeouts.running() == 0)


def test_a_grpc_client_that_never_reads_loses_its_request(short_timeouts):
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(short_timeouts.address, options) as channel:
        generate = channel.unary_stream(f"/{SCHEDULER}/Generate", pb.GenerateRequest.SerializeToString)
        call = generate(endless(stream=True, return_logprob=True, top_logprobs_num=200))
        short_timeouts.wait_for_log("Ended a gRPC call whose client had read nothing")
        wait_until(lambda: short_timeouts.running() == 0)
        call.cancel()


def test_a_grpc_call_whose_message_never_comes_times_out(short_timeouts):
    def silence():
        short_timeouts.wait_for_log("whose message had not arrived")
        yield from ()

    generate = short_timeouts.channel.stream_stream(f"/{SCHEDULER}/Generate")
    with ends_with(grpc.StatusCode.DEADLINE_EXCEEDED, "did not arrive"):
        list(generate(silence()))
    with ends_with(grpc.StatusCode.INVALID_ARGUMENT, "no request message"):
        list(generate(iter(())))


def test_oversized_grpc_metadata_is_refused(tight):
    assert list(tight.stub.Generate(request(), metadata=[("note", "a" * 12_000)]))
    with ends_with(grpc.StatusCode.RESOURCE_EXHAUSTED, "metadata"):
        list(tight.stub.Generate(request(), metadata=[("note", "a" * 20_000)]))


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_the_ipv6_wildcard_serves_both_families(tiny_model):
    with Worker(tiny_model, "--host", "::", "--api-key", "secret") as worker:
        for host in ("127.0.0.1", "[::1]"):
            assert worker.http.get(worker.url.replace("[::]", host) + "/health").status_code == 200
            with grpc.insecure_channel(
                worker.address.replace("[::]", host), [("grpc.enable_http_proxy", 0)]
            ) as channel:
                assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"")
