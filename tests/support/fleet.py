"""Prefill and decode workers, each a process that keeps its ports when it is started again."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.api.grpc.worker import Worker
from tests.support.gateway import free_ports, gateway
from tests.support.server import TIMEOUT

SETTLING_SECONDS = 10


class Member:
    def __init__(self, model, role, ports, flags):
        self.role = role
        self.port, self.grpc_port, self.bootstrap_port = ports
        self.server = None
        self._launch = [
            *(model, *flags, "--disaggregation-mode", role, "--port", self.port, "--grpc-port", self.grpc_port),
            *("--disaggregation-bootstrap-port", self.bootstrap_port, "--disaggregation-peers", "127.0.0.1"),
        ]

    def start(self):
        self.server = Worker(*self._launch)

    def kill(self):
        if server := self.server:
            server.process.kill()
            server.__exit__()

    def gateway_flags(self, protocol):
        url = f"{protocol}://127.0.0.1:{self.port if protocol == 'http' else self.grpc_port}"
        return ["--prefill", url, self.bootstrap_port] if self.role == "prefill" else ["--decode", url]

    def assert_nothing_is_held(self):
        server = self.server
        deadline = time.monotonic() + SETTLING_SECONDS
        while any((load := server.load())["queues"].values()) or load["num_used_tokens"]:
            assert time.monotonic() < deadline, f"a {self.role} worker still has {load['queues']}"
            time.sleep(0.02)
        metric = server.metrics()
        assert metric("kv_available_tokens") + metric("kv_evictable_tokens") == metric("max_total_num_tokens")
        assert server.http.post("/flush_cache").is_success, "a request is still in some list"
        assert server.metrics()("kv_available_tokens") == metric("max_total_num_tokens")
        self.assert_no_errors()

    def assert_no_errors(self):
        """A request may fail with its peer. A fault of this worker's own leaves a traceback too."""
        log = "".join(line for line in self.server.log if "request.failed" not in line)
        assert "ERROR" not in log and "Traceback" not in log, log[-4000:]


class Fleet:
    """`prefills` and `decodes` give each worker's own flags."""

    def __init__(self, model, flags, prefills, decodes):
        roles = [("prefill", own) for own in prefills] + [("decode", own) for own in decodes]
        ports = free_ports(3 * len(roles))
        self.members = [
            Member(model, role, ports[index :: len(roles)], [*flags, *own]) for index, (role, own) in enumerate(roles)
        ]
        self.prefills, self.decodes = self.members[: len(prefills)], self.members[len(prefills) :]

    def __enter__(self):
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(Member.start, self.members))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()

    def gateway(self, protocol, *flags, replicas=1):
        """With `--dp-aware` it counts each of a worker's `replicas` as a worker."""
        workers = [flag for member in self.members for flag in member.gateway_flags(protocol)]
        count = replicas * len(self.members)
        return gateway(count, "--pd-disaggregation", *workers, "--worker-wedge-secs", TIMEOUT, *flags)
