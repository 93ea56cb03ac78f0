"""Measures how close single-stream decode comes to the memory bandwidth, on an MoE model with random weights."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Final

import msgspec

from benchmarks.ceilings import Shape, take_probe
from benchmarks.entry import run_main
from benchmarks.server import headrace
from headrace.clients.bench.load import measure
from headrace.clients.bench.workloads import Workload
from headrace.runner.host import usable_threads

# Qwen3-30B-A3B's dimensions. With six layers and this vocabulary, experts are 60% of the bytes read, as in that model.
EXPERTS, TOP_K, EXPERT_WIDTH = 128, 8, 768
VOCABULARY: Final = 20_000
WORKLOAD: Final = Workload(requests=1, clients=1, own_prompt=1, output=64)


def shape_of(layers: int) -> Shape:
    """Returns the shape of a dense model with as many weights as one token reads, excluding the routers."""
    return Shape(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=TOP_K * EXPERT_WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )


def active_bytes(shape: Shape) -> int:
    routers = shape.num_hidden_layers * EXPERTS * shape.hidden_size
    return 2 * (shape.layer_weights + routers + shape.head_weights)


def write_config(folder: Path, shape: Shape) -> None:
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": EXPERT_WIDTH}
    config = {"model_type": "qwen3_moe", "norm_topk_prob": True, **experts, **msgspec.structs.asdict(shape)}
    (folder / "config.json").write_text(json.dumps(config))


def run_round(url: str, shape: Shape, threads: int) -> tuple[float, float, float, float]:
    """Returns tokens/s, the GB/s that they read, the machine's GB/s, and the ratio of the last two."""
    limit = take_probe(threads).read_gb_s
    rate = measure(url, WORKLOAD)
    used = rate * active_bytes(shape) / 1e9
    print(f"{rate:.1f} tokens/s read {used:.1f} of {limit:.1f} GB/s", flush=True)
    return rate, used, limit, used / limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="each takes 1.25 GB")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.rounds) < 1:
        parser.error("--layers and --rounds must be at least 1")
    shape, threads = shape_of(arguments.layers), usable_threads()[0]
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), shape)
        with headrace(folder, "--load-format", "dummy", "--device", "cpu") as server:
            rounds = [run_round(server.url, shape, threads) for _ in range(arguments.rounds)]
    rate, used, limit, share = map(median, zip(*rounds, strict=True))
    print(f"\nEach token reads {active_bytes(shape) / 1e6:.0f} MB of weights. Medians of {arguments.rounds}:\n")
    print("| Tokens/s | Weights read, GB/s | Memory's limit, GB/s | Share |\n|---:|---:|---:|---:|")
    print(f"| {rate:.1f} | {used:.1f} | {limit:.1f} | {share:.0%} |")


if __name__ == "__main__":
    run_main(main)
