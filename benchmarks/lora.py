"""Measures the cost of serving the `batch` workload with four rank-16 LoRA adapters on every linear module."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Final

import numpy as np
from safetensors.numpy import save_file

from benchmarks.compare import model_folder
from benchmarks.entry import run_main
from benchmarks.server import headrace
from headrace.clients.bench.load import Fields, measure
from headrace.clients.bench.workloads import WORKLOADS
from headrace.models.weights.tensors import Safetensors

ADAPTERS: Final = ("a", "b", "c", "d")
RANK: Final = 16
CASES: Final[dict[str, Fields]] = {
    "No adapters": lambda _: {},
    "Four adapters": lambda index: {"lora_path": ADAPTERS[index % len(ADAPTERS)]},
}


def write_adapter(folder: Path, model: Path, seed: int) -> Path:
    """Writes a random adapter in float32, as peft saves one."""
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in Safetensors(model).shapes().items():
        if name.endswith("_proj.weight"):
            for matrix, size in ("lora_A", (RANK, shape[1])), ("lora_B", (shape[0], RANK)):
                values = random.standard_normal(size, np.float32) * 0.02
                tensors[f"base_model.model.{name.removesuffix('weight')}{matrix}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def run_rounds(url: str, rounds: int) -> list[list[float]]:
    """Returns each case's rates. The cases alternate in order, because a machine's speed drifts."""
    rates: dict[str, list[float]] = {case: [] for case in CASES}
    for index in range(rounds):
        for case in reversed(CASES) if index % 2 else CASES:
            rates[case].append(measure(url, WORKLOADS["batch"], fields=CASES[case]))
            print(f"Round {index + 1}, {case.lower()}: {rates[case][-1]:.1f} tokens/s", flush=True)
    return list(rates.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    arguments, flags = parser.parse_known_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    model = model_folder(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [f"{name}={write_adapter(Path(scratch, name), model, seed)}" for seed, name in enumerate(ADAPTERS)]
        with headrace(model, *flags, "--lora-paths", *paths) as server:
            server.check_text()
            plain, adapted = run_rounds(server.url, arguments.rounds)
    print(f"\n| Median of {arguments.rounds} | {' | '.join(CASES)} | Cost in a round |\n|---|---:|---:|---:|")
    costs = [1 - slow / fast for fast, slow in zip(plain, adapted, strict=True)]
    cost = f"{median(costs):.0%} ({min(costs):.0%} to {max(costs):.0%})"
    print(f"| `batch`, tokens/s | {median(plain):.0f} | {median(adapted):.0f} | {cost} |")


if __name__ == "__main__":
    run_main(main)
