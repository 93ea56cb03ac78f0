"""Real transports on loopback, over pools that are plain arrays."""

import socket
import threading

import numpy as np

from headrace.core.kv_store import KvLayout
from headrace.features.disaggregation.peer_messages import Pull
from headrace.features.disaggregation.transport.addresses import PeerAllowlist
from headrace.features.disaggregation.transport.handshake import KvCompatibility
from headrace.features.disaggregation.transport.listener import listen
from headrace.features.disaggregation.transport.tcp import TcpTransport
from headrace.features.disaggregation.transport_events import ConnectionLost, Received
from tests.sim.sides import weights_id
from tests.support.server import TIMEOUT

HOST = "127.0.0.1"


class Pool:
    layout = KvLayout("test", "int8", layers=1, heads=2, head_size=1, head_bytes=1 << 17)  # four pages to a frame

    def __init__(self):
        self.pages = np.zeros((64, self.layout.heads, self.layout.head_bytes), np.uint8)
        self.reads = []
        self.touched, self.may_go_on = threading.Event(), threading.Event()
        self.may_go_on.set()

    def fill(self):
        self.pages[:] = np.random.default_rng(0).integers(1, 256, self.pages.shape, np.uint8)

    def read(self, pages, tokens):
        self._pass_gate()
        self.reads.append((list(pages), tokens))
        return self.pages[pages]

    def write(self, pages, data):
        self._pass_gate()
        self.pages[pages] = data

    def _pass_gate(self):
        self.touched.set()
        assert self.may_go_on.wait(TIMEOUT)


class Endpoint:
    """One worker's transport. With a `port`, it listens."""

    def __init__(self, port=None, key=None, peers=(), identity=None):
        self.pool, self.window_pool = Pool(), Pool()
        listener = None if port is None else listen(HOST, port)
        self.port = listener and listener.getsockname()[1]
        identity = identity or KvCompatibility({"architecture": "tiny"}, weights_id())
        self.transport = TcpTransport(
            lambda: [self.pool, self.window_pool], lambda: identity, key, PeerAllowlist(peers), listener
        )
        self.events = []
        self.woken = threading.Semaphore(0)
        self.transport.start(self.woken.release)

    def next(self, kind):
        """Waits for an event of this kind. Like the scheduler, it polls only after a wake-up."""
        while not (found := [event for event in self.events if isinstance(event, kind)]):
            assert self.woken.acquire(timeout=TIMEOUT), self.events
            self.events += self.transport.take_events()
        self.events.remove(found[0])
        return found[0]

    def call(self, port, host=HOST):
        connection = self.transport.connect(host, port)
        self.transport.send(connection, Pull(0))
        return connection

    def connect_to(self, prefill, port=None):
        """Connects to `prefill`, and returns the connection's number on this side and on that one."""
        return self.call(port or prefill.port), prefill.next(Received).connection

    def refusal(self, port, host=HOST):
        connection, lost = self.call(port, host), self.next(ConnectionLost)
        assert lost.connection == connection
        return lost


class Relay:
    """Relays one connection, until it is told to go quiet as a cut cable or a frozen machine does."""

    def __init__(self, port):
        self.quiet = False
        self.heard = bytearray()
        self._sockets = [socket.create_server((HOST, 0)), socket.create_connection((HOST, port))]
        self.port = self._sockets[0].getsockname()[1]
        threading.Thread(target=self._join, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            each.close()

    def inject(self, data):
        """Sends `data` to the listening end."""
        self._sockets[1].sendall(data)

    def _join(self):
        self._sockets.append(self._sockets[0].accept()[0])
        threading.Thread(target=self._relay, args=self._sockets[1:], daemon=True).start()
        self._relay(*self._sockets[:0:-1])

    def _relay(self, source, sink):
        try:
            while (data := source.recv(1 << 16)) and not self.quiet:
                self.heard += data
                sink.sendall(data)
            if not self.quiet:
                sink.shutdown(socket.SHUT_WR)
        except OSError:
            pass
