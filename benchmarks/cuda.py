"""Serves random weights in Llama-3.1-8B's shape over HTTP, and prints each figure beside the GPU's limit for it."""

import http.client
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

import tokenizers
import torch

from benchmarks.cuda_limits import Ceilings, Costs, measure_ceilings, watching_idleness
from benchmarks.server import launch
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.load import measure
from headrace.clients.bench.workloads import Workload, random_tokens

LLAMA_8B: Final = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16384,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
PEERS: Final = {
    "sglang": "sglang.launch_server --chunked-prefill-size 8192 --model-path",
    "vllm": "vllm.entrypoints.openai.api_server --max-num-seqs 256 --max-num-batched-tokens 8192 --model",
}
SHORT_PROMPT: Final = 16


@dataclass(frozen=True)
class Setup:
    config: dict[str, Any]
    device: str = "cuda"
    matrix_side: int = 8192
    prompt: int = 8192
    streams: int = 256
    output: int = 1024


@dataclass(frozen=True)
class Figures:
    """One server's measurements. Rates are in tokens per second."""

    solo: float
    prefill: float
    batched: float
    output: int  # tokens in each answer
    idle: float | None = None


def write_model(folder: Path, config: dict[str, Any]) -> None:
    """Writes the config and a dummy tokenizer, which the other servers need."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(config["vocab_size"])}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))


def serve_and_measure(name: str, arguments: list[str], setup: Setup) -> Figures:
    on_gpu = setup.device == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else 0
    with launch(name, [sys.executable, "-m", *arguments, "--load-format", "dummy"]) as server:
        print(f"{name} gave its first token after {server.first_token_seconds:.0f} s", flush=True)
        prefill = Workload(requests=8, clients=2, own_prompt=setup.prompt, output=1, rates_prompt=True)
        solo = Workload(requests=1, clients=1, own_prompt=SHORT_PROMPT, output=setup.output)
        measure(server.url, prefill)
        rates = measure(server.url, solo), measure(server.url, prefill)
        with ExitStack() as stack:
            idle = (
                stack.enter_context(watching_idleness(str(torch.cuda.get_device_properties(0).uuid))) if on_gpu else []
            )
            batched = stream_all(server.url, setup)
        # The next server sizes itself by the memory that is free, so this one's workers must be gone.
        os.kill(server.pid, signal.SIGTERM)
        deadline = time.monotonic() + 30
        while on_gpu and torch.cuda.mem_get_info()[0] < 0.95 * free and time.monotonic() < deadline:
            time.sleep(0.1)
    return Figures(*rates, batched, setup.output, *idle)


def stream_all(url: str, setup: Setup) -> float:
    def stream(prompt: list[int]) -> None:
        body = {"model": "bench", "prompt": prompt, "max_tokens": setup.output, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            last = connection.getresponse().read().split(b"data: ")[-2:][0]
        if (json.loads(last).get("usage") or {}).get("completion_tokens") != setup.output:
            raise BenchmarkError(f"a stream of {setup.output} tokens ended with {last[:300]!r}")

    prompts = [random_tokens(SHORT_PROMPT) for _ in range(setup.streams)]
    started = time.perf_counter()
    with ThreadPoolExecutor(setup.streams) as clients:
        list(clients.map(stream, prompts))
    return setup.streams * setup.output / (time.perf_counter() - started)


def measure_transformers(setup: Setup) -> Figures:
    """Measures transformers in this process, with no server, and with shorter outputs because it is slow."""
    import transformers

    config, output = transformers.LlamaConfig.from_dict(setup.config), setup.output // 8
    with torch.device(setup.device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]

    def seconds(streams: int, prompt: int, count: int) -> float:
        ids = torch.tensor([random_tokens(prompt) for _ in range(streams)], device=setup.device)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
        model.generate(ids, max_new_tokens=2, **options).cpu()
        started = time.perf_counter()
        model.generate(ids, min_new_tokens=count, max_new_tokens=count, **options).cpu()
        return time.perf_counter() - started

    solo, batched = (streams * output / seconds(streams, SHORT_PROMPT, output) for streams in (1, setup.streams))
    return Figures(solo, setup.prompt / seconds(1, setup.prompt, 1), batched, output)


def table(results: dict[str, Figures], ceilings: Ceilings, setup: Setup) -> str:
    costs, fast, deterministic = Costs(setup.config), results["Headrace"], results["Headrace, deterministic"]

    def solo(figures: Figures) -> str:
        share = figures.solo * costs.decode_bytes(SHORT_PROMPT + figures.output / 2) / ceilings.bytes_per_second
        return f"{figures.solo:,.1f} ({share:.0%} of bandwidth)"

    def prefill(figures: Figures) -> str:
        share = figures.prefill * costs.prefill_flops(setup.prompt) / ceilings.flops
        return f"{figures.prefill:,.0f} ({share:.0%} of the matmul rate)"

    def batched(figures: Figures) -> str:
        return f"{figures.batched:,.0f}" + ("" if figures.idle is None else f" (device idle {figures.idle:.1%})")

    def row(title: str, target: str, cell: Callable[[Figures], str], rate: str) -> list[str]:
        slower = getattr(fast, rate) / getattr(deterministic, rate) - 1
        return [title, target, *map(cell, results.values()), f"{slower:+.0%}"]

    header = ["Tokens/s", "Target on an H100", *results, "Deterministic's extra time (target 15%)"]
    rows = [
        header,
        ["---"] * len(header),
        row("One stream", "80% of bandwidth", solo, "solo"),
        row(f"Prefill, {setup.prompt:,} tokens a step", "70% of the matmul rate", prefill, "prefill"),
        row(f"Decode at {setup.streams} streams", "device idle under 3%", batched, "batched"),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def run(setup: Setup) -> None:
    ceilings = measure_ceilings(setup.device, setup.matrix_side)
    torch.cuda.empty_cache()
    print(f"Limits: {ceilings.bytes_per_second / 1e9:,.0f} GB/s, {ceilings.flops / 1e12:,.1f} TFLOP/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), setup.config)
        model = [folder, "--served-model-name", "bench"]
        ours = ["headrace", "serve", "--model-path", *model, "--device", setup.device]
        ours += ["--chunked-prefill-size", str(setup.prompt), "--max-running-requests", str(setup.streams)]
        modes = {"Headrace": [], "Headrace, deterministic": ["--enable-deterministic-inference"]}
        results = {name: serve_and_measure(name, [*ours, *flags], setup) for name, flags in modes.items()}
        # Printed twice, so that a baseline which fails or is slow to start costs none of these figures.
        print(table(results, ceilings, setup), flush=True)
        if peer := next(filter(find_spec, PEERS), None):
            results[peer] = serve_and_measure(peer, [*PEERS[peer].split(), *model], setup)
        else:
            print("Neither SGLang nor vLLM is installed, so the baseline is transformers, without HTTP", flush=True)
            results["transformers"] = measure_transformers(setup)
    print(table(results, ceilings, setup))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"This benchmark needs an NVIDIA GPU, and torch {torch.__version__} finds none.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    try:
        run(Setup(LLAMA_8B))
    except BenchmarkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
