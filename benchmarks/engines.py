"""The engines that are compared, each with the best settings found for it."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from benchmarks import peer
from benchmarks.ceilings import Shape, take_probe
from benchmarks.server import Process, Server, headrace, launch
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.workloads import Workload, random_tokens

OURS: Final = "Headrace"
_QUANTIZATION: Final = {16: (), 8: ("--quantization", "int8"), 4: ("--quantization", "int4")}
_GGUF_TYPES: Final = {16: "F16", 8: "Q8_0", 4: "Q4_0"}


@dataclass(frozen=True)
class Setup:
    folder: Path
    shape: Shape
    bits: int
    threads: int
    workloads: list[Workload]  # the peers reserve memory for these

    def gguf(self) -> Path:
        return peer.converted_model(self.folder, _GGUF_TYPES[self.bits])


@dataclass(frozen=True)
class Pipeline(Process):
    """OpenVINO GenAI, timed inside its process, so that it pays for no HTTP."""

    call: Callable[..., Any]

    def ask(self, question: str) -> str:
        return str(self.call(question=question))

    def rate(self, workload: Workload, prompts: list[list[int]]) -> float:
        self.call(prompts=[random_tokens(8)], output=4, clients=1)  # wakes its threads
        seconds = float(self.call(prompts=prompts, output=workload.output, clients=workload.clients))
        return workload.rated_tokens / seconds


def _headrace(setup: Setup) -> AbstractContextManager[Server]:
    return headrace(setup.folder, *_QUANTIZATION[setup.bits])


def _llama_server(setup: Setup) -> AbstractContextManager[Server]:
    slots = max(workload.clients for workload in setup.workloads)
    longest = max(workload.prompt + workload.output for workload in setup.workloads)
    # With bfloat16 dot products, it runs that type half again as fast as F16.
    as_bf16 = setup.bits == 16 and take_probe(setup.threads).bf16_gflop_s
    gguf = peer.converted_model(setup.folder, "BF16") if as_bf16 else setup.gguf()
    flags = ["-m", gguf, "-t", setup.threads, "-np", slots, "-c", slots * 256 * (longest // 256 + 1)]
    return launch("llama-server", [str(word) for word in (peer.built("llama-server"), *flags)])


@contextmanager
def _openvino(setup: Setup) -> Iterator[Pipeline]:
    tokens = max(workload.clients * (workload.prompt + workload.output) for workload in setup.workloads)
    properties = {
        "cache_gib": math.ceil(1.25 * tokens * setup.shape.kv_bytes_per_token / 2**30),
        "INFERENCE_NUM_THREADS": setup.threads,
        "KV_CACHE_PRECISION": "f16",  # as in the other engines, and no slower than its default of 8 bits
    }
    worker = Path(__file__).with_name("openvino_worker.py")
    command = [sys.executable, "-P", str(worker), str(setup.gguf()), json.dumps(properties)]
    variables = os.environ | {"PYTHONPATH": str(peer.openvino_packages())}
    pipe, started = subprocess.PIPE, time.perf_counter()
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=variables, text=True) as process,
    ):

        def call(**job: Any) -> Any:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps(job), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise BenchmarkError(f"OpenVINO GenAI stopped:\n{Path(log.name).read_text(errors='replace')[-2000:]}")
            return json.loads(answer)

        try:
            call(prompts=[random_tokens(8)], output=1, clients=1)
            yield Pipeline("OpenVINO GenAI", process.pid, time.perf_counter() - started, call)
        finally:
            process.kill()


Launcher = Callable[[Setup], AbstractContextManager[Process]]
PEERS: Final[dict[str, tuple[str, Launcher]]] = {
    "llama": ("llama-server", _llama_server),
    "openvino": ("OpenVINO GenAI", _openvino),
}


def launchers(peers: list[str]) -> dict[str, Launcher]:
    return {OURS: _headrace, **dict(PEERS[name] for name in peers)}
