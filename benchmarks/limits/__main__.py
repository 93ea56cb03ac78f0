"""python -m benchmarks.limits [--only WORD ...]. It needs Linux, and exits with 1 if any row misses its bound."""

import argparse
import json
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from huggingface_hub import hf_hub_download

from benchmarks.limits.bystander import Bystander
from benchmarks.limits.cases import CONTEXT, LIMITS, Limit
from benchmarks.limits.grpc_cases import GRPC_LIMITS
from benchmarks.limits.probe import Exchange, Request, connect, memory_mib, reset_peak, send
from benchmarks.limits.requests import samples
from benchmarks.server import Server, headrace

CAP_BYTES: Final = 4 << 30
MAX_STALL_MS: Final = 100
BASE_MIB: Final = 100  # a call may add this, and four times its request and reply

# This model's steps take a few milliseconds, so any long gap in another client's stream is the server's fault.
_TINY_MODEL: Final = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": CONTEXT,
    "eos_token_id": 2,
}
_TINY_FLAGS: Final = ("--load-format", "dummy", "--max-total-tokens", 2 * CONTEXT, "--chunked-prefill-size", 32)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the limits whose names have one")
    words = parser.parse_args().only
    print(f"{'Limit':44} {'Size':>10} {'Status':>6} {'Seconds':>8} {'Added MiB':>10} {'Allowed':>8} {'Gap ms':>7}")
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # some cases open over 1,000 connections
    misses = 0
    with tempfile.TemporaryDirectory() as folder:
        tiny = _write_tiny_model(Path(folder))
        for limit in (*LIMITS, *GRPC_LIMITS):
            if any(word.lower() in limit.name.lower() for word in words):
                misses += sum(_try(limit, (limit.model,) if limit.model else (tiny, *_TINY_FLAGS)))
    print(f"{misses} rows miss their bound." if misses else "Every row is within its bounds.")
    return int(bool(misses))


def _write_tiny_model(folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(_TINY_MODEL))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder / name)
    return folder


def _try(limit: Limit, model: tuple[object, ...]) -> Iterator[bool]:
    """Yields whether each size misses. Each gets a new server, so memory freed by an earlier call hides nothing."""
    for size in sorted(
        {limit.typical, min(10 * limit.typical, limit.maximum), limit.maximum, limit.maximum + limit.overshoot}
    ):
        if size > limit.maximum and not limit.refuses:
            continue
        with headrace(*model, "--host-memory", CAP_BYTES, *limit.flags) as server:
            resource.prlimit(server.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
            yield _measure(server, limit, size)


def _measure(server: Server, limit: Limit, size: int) -> bool:
    """Prints one row, and returns whether it misses a bound."""
    work, bystander = limit.build(size), Bystander(server.url, limit.generates)
    if not limit.model:  # The model's own buffers are first touched by a full batch, whoever sends it.
        send(server.url, samples(64))
    for request in limit.setup:
        send(server.url, request)
    with bystander.watching():
        reset_peak(server.pid)
        before, started = memory_mib(server.pid, "VmRSS"), time.perf_counter()
        exchange = send(server.url, work) if isinstance(work, Request) else work(server.url)
        _wait_until_idle(server.url)
        seconds = time.perf_counter() - started
    added, gap = memory_mib(server.pid, "VmHWM") - before, 1000 * bystander.longest_gap
    allowed = BASE_MIB + (4 * exchange.nbytes + limit.exempt_bytes(size)) / 2**20
    misses = {
        "status": not _is_expected(exchange, size > limit.maximum or not limit.is_legal),
        "memory": added > allowed,
    }
    misses["stall"] = gap > MAX_STALL_MS
    verdict = " ".join(f"MISS:{name}" for name, missed in misses.items() if missed)
    figures = f"{size:>10} {exchange.status or 'left':>6} {seconds:8.2f} {added:10.0f} {allowed:8.0f} {gap:7.0f}"
    print(f"{limit.name:44} {figures} {verdict}", exchange.start_of_reply if misses["status"] else "", flush=True)
    return bool(verdict)


def _is_expected(exchange: Exchange, is_past: bool) -> bool:
    return exchange.status in ((400, 413, 414, 431, 503) if is_past else (0, 200))


def _wait_until_idle(url: str) -> None:
    """Waits until only the bystander's request is left, since an abandoned call may still be finishing."""
    connection = connect(url)
    while True:
        connection.request("GET", "/get_load")
        if json.load(connection.getresponse())[0]["num_reqs"] <= 1:
            connection.close()
            return
        time.sleep(0.05)


if __name__ == "__main__":
    sys.exit(main())
