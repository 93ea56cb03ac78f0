import socket
import struct
import time

import httpx
import pytest

from headrace.core.errors import LaunchError
from headrace.features.disaggregation.peer_messages import Pull
from headrace.features.disaggregation.transport import connection, handshake, tcp
from headrace.features.disaggregation.transport.addresses import PeerAllowlist
from headrace.features.disaggregation.transport.handshake import KvCompatibility
from headrace.features.disaggregation.transport.listener import listen
from headrace.features.disaggregation.transport.wire import Kind
from headrace.features.disaggregation.transport_events import ConnectionLost, Received
from tests.features.disaggregation.transport.rig import HOST, Pool, Relay
from tests.sim.sides import weights_id
from tests.support.server import TIMEOUT


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [("sesame", "other", "has another key"), ("sesame", None, "has a key"), (None, "sesame", "has no key")],
)
def test_both_ends_need_the_same_key(end, theirs, ours, cause):
    prefill = end(port=0, key=theirs)
    with Relay(prefill.port) as relay:
        assert cause in end(key=ours).refusal(relay.port).cause
    assert b"tiny" not in relay.heard and prefill.transport.take_events() == []


def test_the_key_never_travels(end):
    prefill = end(port=0, key="sesame")
    with Relay(prefill.port) as relay:
        end(key="sesame").connect_to(prefill, relay.port)
    assert b"tiny" in relay.heard and b"sesame" not in relay.heard


def test_another_model_is_refused_by_name(end):
    prefill = end(port=0, identity=KvCompatibility({"architecture": "vast"}, weights_id()))
    cause = f"The prefill worker at {HOST} port {prefill.port} differs in its architecture: 'vast' there, 'tiny' here."
    assert end().refusal(prefill.port).cause == cause


def test_weights_must_match_at_launch_or_now(end):
    prefill = end(port=0, identity=KvCompatibility({}, weights_id("first", "third")))
    for launched, present in ("first", "second"), ("third", "third"):
        end(identity=KvCompatibility({}, weights_id(launched, present))).connect_to(prefill)
    assert "holds other weights" in end(identity=KvCompatibility({}, weights_id("other"))).refusal(prefill.port).cause


def test_another_version_is_refused(end, monkeypatch):
    versions, greeting = iter([1, 2]), handshake._Greeting
    say = handshake._send
    monkeypatch.setattr(handshake, "VERSION", 3)
    monkeypatch.setattr(handshake, "_send", lambda wire, _: say(wire, greeting(next(versions), False, bytes(32))))
    assert "of the transfer protocol, and this worker 3" in end().refusal(end(port=0).port).cause


@pytest.mark.parametrize("peers", [[HOST], ["127.0.0.0/8"], ["127.0.0.2", "localhost"]])
def test_a_named_peer_is_called(end, peers):
    prefill = end(port=0)
    end(peers=peers).call(prefill.port, "localhost")
    assert prefill.next(Received).message == Pull(0)


@pytest.mark.parametrize("host", [HOST, "localhost", "127.1"])
def test_no_connection_is_made_to_any_other(end, host):
    with listen(HOST, 0) as listener:
        lost = end(peers=["127.0.0.2/31"]).refusal(listener.getsockname()[1], host)
        assert lost.status == 403 and "is not among --disaggregation-peers" in lost.cause
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_bad_addresses_are_explained(end):
    with pytest.raises(LaunchError, match="without ports"):
        PeerAllowlist(["127.0.0.1:8998"])
    prefill = end(port=0)
    with pytest.raises(LaunchError, match="choose another --disaggregation-bootstrap-port"):
        listen(HOST, prefill.port)
    assert "no such port" in end().refusal(prefill.port + 65536).cause
    assert "cannot be found" in end().refusal(prefill.port, "a" * 64).cause


def test_a_restarted_peer_works_again(end):
    prefill, decode = end(port=0), end()
    old, _ = decode.connect_to(prefill)
    prefill.transport.close()
    assert decode.next(ConnectionLost).connection == old
    decode.transport.send(old, Pull(1))
    decode.transport.receive_pages(old, 1, [0]).revoke()
    assert "nothing listens there" in decode.refusal(prefill.port).cause
    assert decode.connect_to(end(port=prefill.port))[0] != old


def test_silence_is_noticed_within_15_seconds():
    assert connection.HEARTBEAT_SECONDS * (connection.MISSED_HEARTBEATS + 1) < 15


def test_an_idle_connection_lives_and_a_silent_one_ends_on_both_sides(end, fast_heartbeats):
    prefill, decode = end(port=0), end()
    with Relay(prefill.port) as relay:
        _, there = decode.connect_to(prefill, relay.port)
        time.sleep(1.5 * connection.HEARTBEAT_SECONDS * connection.MISSED_HEARTBEATS)
        assert prefill.transport.take_events() == decode.transport.take_events() == []
        relay.quiet = True
        prefill.transport.send_pages(there, 0, 0, list(range(64)), 1024)
        for side in prefill, decode:
            assert "has not answered" in side.next(ConnectionLost).cause


def test_a_port_that_never_answers_is_given_up(end, fast_heartbeats):
    with listen(HOST, 0) as listener:
        assert "has not answered" in end().refusal(listener.getsockname()[1]).cause


@pytest.mark.parametrize(
    ("kind", "size", "payload"),
    [
        (Kind.MESSAGE, connection.MAX_MESSAGE_BYTES + 1, b""),
        (Kind.MESSAGE, 2, b"\xc1\xc1"),
        (Kind.PAGES, 5 * Pool.layout.page_bytes, b""),
        (Kind.PAGES, 1, b""),
        (Kind.HEARTBEAT, 1, b""),
        (99, 0, b""),
    ],
)
def test_a_bad_frame_ends_its_connection_alone(end, kind, size, payload):
    prefill, bystander = end(port=0), end()
    here, there = bystander.connect_to(prefill)
    with Relay(prefill.port) as relay:
        end().connect_to(prefill, relay.port)
        relay.inject(struct.pack("<BIqI", kind, size, 0, 0) + payload)
        assert "does not speak" in prefill.next(ConnectionLost).cause
    bystander.transport.send(here, Pull(1))
    assert prefill.next(Received) == Received(there, Pull(1))


def test_idle_clients_cannot_crowd_a_worker_out(end, monkeypatch):
    monkeypatch.setattr(tcp, "MAX_HANDSHAKES", 1)
    prefill = end(port=0)
    with socket.create_connection((HOST, prefill.port), TIMEOUT) as idle:
        end().connect_to(prefill)
        assert idle.recv(1) == b""


def test_a_prefill_worker_takes_only_so_many_connections(end, monkeypatch):
    monkeypatch.setattr(tcp, "MAX_ACCEPTED", 1)
    prefill, first = end(port=0), end()
    here, there = first.connect_to(prefill)
    assert "has closed the connection" in end().refusal(prefill.port).cause
    first.transport.disconnect(here)
    assert prefill.next(ConnectionLost).connection == there
    end().connect_to(prefill)
    assert first.transport.take_events() == []


def test_a_transport_wakes_its_scheduler_when_asked(end):
    alone = end()
    alone.transport.wake_after(10 * TIMEOUT)
    alone.transport.wake_after(0.01)
    assert alone.woken.acquire(timeout=TIMEOUT)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_the_unspecified_ipv6_address_serves_both_families():
    with listen("::", 0) as listener, socket.create_connection((HOST, listener.getsockname()[1]), TIMEOUT):
        listener.settimeout(TIMEOUT)
        with listener.accept()[0] as accepted:
            assert (accepted.family, accepted.getpeername()[0]) == (socket.AF_INET6, f"::ffff:{HOST}")


def test_the_port_answers_a_health_probe(end):
    with httpx.Client(base_url=f"http://{HOST}:{end(port=0, key='sesame').port}", trust_env=False) as http:
        assert (http.get("/health").status_code, http.get("/route").status_code) == (200, 404)
