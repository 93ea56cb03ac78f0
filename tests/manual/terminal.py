"""Runs a page's commands. Only models, ports and sizes are swapped, for tiny, free and small ones."""

import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory
from smg_grpc_proto.generated import sglang_scheduler_pb2  # noqa: F401 (fills the pool)

from tests.deploy.files import run
from tests.manual.commands import check, launch_args, split_script, words_of
from tests.support.gateway import free_ports, gateway, offline_environment
from tests.support.server import TIMEOUT, Server

DEFAULT_PORT = "30000"
SMALL = ("--threads", 1, "--max-total-tokens", 16384)
ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):(\d+)")


class Terminal(ExitStack):
    """Runs one page's commands. The `shared` server stands in for the default port until the page starts its own."""

    def __init__(self, shared, stand_in):
        super().__init__()
        self._stand_in = stand_in
        self._ports = {DEFAULT_PORT: shared.url.rpartition(":")[2]}
        self._servers = {}
        self._variables = {}

    def run(self, script):
        runners = {"curl": self._curl, "grpcurl": self._grpcurl, "smg": self._gateway}
        for command in split_script(script):
            words = words_of(command, self._variables)
            program = Path(words[0]).name if words else ""
            if program in runners:
                runners[program](command, words[1:])
                continue
            if program == "headrace" and words[1] in ("chat", "batch"):
                self._client(words[1:])
                continue
            check(words)
            if program == "headrace" and words[1] == "serve" and "--help" not in words:
                self._serve(words[2:])

    def local(self, text):
        """Maps an address in the page to the real server. Raises `KeyError` if the page started none there."""
        return ADDRESS.sub(lambda found: f"127.0.0.1:{self._ports[found[1]]}", text)

    def _serve(self, words):
        args = launch_args(words)
        if args.device == "cuda" or args.nnodes > 1 or args.tp_size > 2:
            return
        port, words = str(args.server.port), [word for word in words if word != "..."]
        self._ports[port], bootstrap_port = free_ports(2)
        own = ["--model-path", self._stand_in(args.model_path), "--host", "127.0.0.1", "--port", self._ports[port]]
        if args.speculative_draft_model_path:
            own += ["--speculative-draft-model-path", self._stand_in(args.speculative_draft_model_path)]
        if args.context_length:
            own += ["--json-model-override-args", f'{{"max_position_embeddings": {args.context_length}}}']
        if args.hicache_storage_dir:
            own += ["--hicache-storage-dir", "kv"]
        if "--enable-trace" in words:
            collector = self.enter_context(socket.create_server(("127.0.0.1", 0)))
            own += ["--otlp-traces-endpoint", f"127.0.0.1:{collector.getsockname()[1]}"]
        if args.disaggregation_mode == "prefill":
            self._ports[str(args.disaggregation_bootstrap_port)] = bootstrap_port
            own += ["--disaggregation-bootstrap-port", bootstrap_port]
        self._servers.setdefault(port, self.enter_context(ExitStack())).close()
        self._servers[port].enter_context(Server(args.model_path, *words, *SMALL, *own))

    def _client(self, words):
        """Runs `headrace chat` with one line of input. A short context ends a random model's answers."""
        if "://" not in words[1]:
            words = [*words, "--model-path", self._stand_in(words[1]), "--context-length", 128, *SMALL]
        Path("results.jsonl").unlink(missing_ok=True)
        command = [sys.executable, "-m", "headrace", *(self.local(str(word)) for word in words)]
        run(*command, input="Hello!\n", env=offline_environment(), timeout=TIMEOUT)

    def _curl(self, command, words):
        assert any(ADDRESS.search(word) for word in words), "an example may call only this machine"
        strict = "curl() { command curl --silent --show-error --fail-with-body --noproxy '*' \"$@\"; }\n"
        assigned = "".join(f"{name}='{value}'\n" for name, value in self._variables.items())
        script = f"set -eo pipefail\n{strict}{assigned}{self.local(command)}"
        done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=TIMEOUT)
        assert done.returncode == 0 and not done.stderr, done.stderr + done.stdout
        assert 'data: {"error"' not in done.stdout

    def _grpcurl(self, _, words):
        """Makes the same call from Python, since only `make test-clients` installs grpcurl."""
        *options, address, path = words
        body = options[options.index("-d") + 1] if "-d" in options else "{}"
        method = descriptor_pool.Default().FindMethodByName(path.replace("/", "."))
        request = json_format.Parse(body, message_factory.GetMessageClass(method.input_type)())
        with grpc.insecure_channel(self.local(address), [("grpc.enable_http_proxy", 0)]) as channel:
            assert list(channel.unary_stream(f"/{path}")(request.SerializeToString(), timeout=TIMEOUT))

    def _gateway(self, _, words):
        flags = [str(self._ports.get(word) or self.local(word)) for word in words[1:]]
        with gateway(sum("://" in flag for flag in flags), *flags) as (http, _):
            (model,) = {model["id"] for model in http.get("/v1/models").json()["data"]}
            chat = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 2}
            deadline = time.monotonic() + 20  # over gRPC, the gateway loads a tokenizer after it is ready
            while not (reply := http.post("/v1/chat/completions", json=chat)).is_success:
                assert time.monotonic() < deadline, reply.text
                time.sleep(0.1)
