"""What a weight update costs the streams that run through it, and whether fifty of them leak.

python -m benchmarks.updates [--updates 50]
"""

import argparse
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any, Final

import httpx
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.distributed_c10d import GroupName, _new_process_group_helper

from benchmarks.server import Server, headrace
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.workloads import random_tokens

OLD, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
FLAGS: Final = ("--max-total-tokens", 32768)
STREAMS: Final = 8
GROUP: Final = GroupName("benchmark")


class Trainer:
    """Sends the checkpoint in a folder by each route."""

    def __init__(self, server: Server) -> None:
        self.http = httpx.Client(base_url=server.url, timeout=600, trust_env=False)
        self.routes: dict[str, Callable[[Path, str], None]] = {
            "disk": self._from_disk,
            "tensor": self._from_tensor,
            "distributed": self._from_distributed,
        }
        self._calls = ThreadPoolExecutor(1)
        self._group: Any = None

    def post(self, route: str, **body: object) -> Any:
        return _checked(self.http.post(route, json=body))

    def answers(self) -> list[object]:
        prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time, " * 50]
        sampling = {"max_new_tokens": 16, "sampling_seed": 1, "ignore_eos": True}
        replies = self.post("/generate", text=prompts, sampling_params=sampling, return_logprob=True)
        return [reply["meta_info"]["output_token_logprobs"] for reply in replies]

    def join_group(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        joined = self._calls.submit(self.post, "/init_weights_update_group", group_name=GROUP, backend="gloo", **place)
        store = PrefixStore(GROUP, TCPStore("127.0.0.1", port, 2, is_master=True))
        self._group, _ = _new_process_group_helper(2, 0, [], "gloo", store, GROUP, timeout=timedelta(minutes=10))
        joined.result()

    def _from_disk(self, folder: Path, version: str) -> None:
        self.post("/update_weights_from_disk", model_path=str(folder), weight_version=version)

    def _from_tensor(self, folder: Path, version: str) -> None:
        with (folder / "model.safetensors").open("rb") as file:
            _checked(self.http.post("/update_weights_from_tensor", params={"weight_version": version}, content=file))

    def _from_distributed(self, folder: Path, version: str) -> None:
        tensors = load_file(folder / "model.safetensors")
        received = self._calls.submit(
            self.post,
            "/update_weights_from_distributed",
            names=list(tensors),
            dtypes=[str(tensor.dtype) for tensor in tensors.values()],
            shapes=[tensor.shape for tensor in tensors.values()],
            group_name=GROUP,
            weight_version=version,
        )
        for tensor in tensors.values():
            self._group.broadcast(tensor, 0).wait()
        received.result()


def _checked(response: httpx.Response) -> Any:
    if response.status_code != 200:
        raise BenchmarkError(f"{response.url.path} answered {response.status_code}: {response.text}")
    return response.json()


class Stream(threading.Thread):
    """A streaming request that records each token's arrival time and weight version, until it is aborted."""

    def __init__(self, http: httpx.Client) -> None:
        super().__init__(daemon=True)
        self.tokens: list[tuple[float, str]] = []
        self._http = http
        self.start()

    def run(self) -> None:
        sampling = {"max_new_tokens": 4000, "ignore_eos": True}
        body = {"input_ids": random_tokens(32), "sampling_params": sampling, "stream": True}
        with self._http.stream("POST", "/generate", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self.tokens.append((time.perf_counter(), json.loads(line[6:])["meta_info"]["weight_version"]))

    def wait_for(self, version: str, count: int) -> None:
        while sum(each == version for _, each in self.tokens) < count:
            if not self.is_alive():
                raise BenchmarkError("a stream ended in the middle of an update")
            time.sleep(0.05)


@contextmanager
def streaming(trainer: Trainer, version: str) -> Iterator[list[Stream]]:
    streams = [Stream(trainer.http) for _ in range(STREAMS)]
    for stream in streams:
        stream.wait_for(version, 10)
    yield streams
    trainer.http.post("/abort_request", json={"abort_all": True})
    for stream in streams:
        stream.join()


def measure_route(trainer: Trainer, route: str, old: Path, new: Path, fresh: list[object]) -> None:
    trainer.routes["disk"](old, "old")
    trainer.answers()  # leaves KV of the old weights in the cache
    with streaming(trainer, "old") as streams:
        started = time.perf_counter()
        trainer.routes[route](new, "new")
        seconds = time.perf_counter() - started
        for stream in streams:
            stream.wait_for("new", 10)
        gaps = sorted(b - a for stream in streams for (a, _), (b, _) in pairwise(stream.tokens) if b > started)
    if trainer.answers() != fresh:
        raise BenchmarkError(f"after an update by the {route} route, answers differ from a fresh server's")
    print(f"{route:12} {seconds:7.2f} s {gaps[len(gaps) // 2]:9.3f} s {gaps[-1]:12.3f} s   equal to a fresh server's")


def measure_memory(server: Server, trainer: Trainer, folders: list[Path], updates: int) -> None:
    print(f"\nResident memory, MiB\n{'at first':20} {server.resident_mib():5.0f}")
    for number, send, folder in zip(range(1, updates + 1), cycle(trainer.routes.values()), cycle(folders)):
        send(folder, str(number))
        if number % 10 == 0 or number == updates:
            print(f"{f'after {number} updates':20} {server.resident_mib():5.0f}")
    for tags in (["kv_cache"], ["weights"]):
        trainer.post("/release_memory_occupation", tags=tags)
        print(f"{f'without {tags[0]}':20} {server.resident_mib():5.0f}")
    trainer.post("/resume_memory_occupation")
    print(f"{'resumed':20} {server.resident_mib():5.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=50, help="how many to make while watching memory")
    updates = parser.parse_args().updates
    old, new = (Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])) for name in (OLD, NEW))
    with headrace(new, *FLAGS) as server:
        fresh = Trainer(server).answers()
    with headrace(old, *FLAGS) as server:
        trainer = Trainer(server)
        trainer.join_group()
        print(f"{STREAMS} streams\n{'route':12} {'call':>9} {'median gap':>11} {'longest pause':>14}   later answers")
        for route in trainer.routes:
            measure_route(trainer, route, old, new, fresh)
        measure_memory(server, trainer, [old, new], updates)


if __name__ == "__main__":
    main()
