"""Measures a GPU's bandwidth and FLOP rate, and computes the minimum that a model needs of each."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

import torch


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # read plus written, by a large copy
    flops: float  # of a large bfloat16 product


def measure_ceilings(device: str, side: int) -> Ceilings:
    """Times a copy and a matmul on random values. Zeros would use less power, and run faster than real data."""
    left, right = torch.randn((2, side, side), dtype=torch.bfloat16, device=device)
    source = left.repeat(16, 1)
    target = torch.empty_like(source)
    copy, product = _seconds(lambda: target.copy_(source), device), _seconds(lambda: left @ right.T, device)
    return Ceilings(2 * source.nbytes / copy, 2 * side**3 / product)


def _seconds(work: Callable[[], object], device: str) -> float:
    def burst() -> float:
        started = time.perf_counter()
        for _ in range(10):
            work()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) / 10

    burst()
    return median(burst() for _ in range(5))


@dataclass(frozen=True)
class Costs:
    """The memory traffic and FLOPs of a Llama model in 16 bits."""

    config: dict[str, Any]

    def decode_bytes(self, context: float) -> float:
        """Returns the bytes read to decode one token of one stream: every layer, the LM head and the KV cache."""
        head = self.config["vocab_size"] * self.config["hidden_size"]
        return float(2 * (self._layer_weights + head + 2 * self._width("num_key_value_heads") * context))

    def prefill_flops(self, prompt: int) -> float:
        """Returns the FLOPs for a prompt's average token, which attends to half of the prompt."""
        return 2 * self._layer_weights + 2 * self._width("num_attention_heads") * prompt

    @property
    def _layer_weights(self) -> int:
        attention = 2 * self._width("num_attention_heads") + 2 * self._width("num_key_value_heads")
        mlp = 3 * self.config["intermediate_size"] * self.config["num_hidden_layers"]
        return int(self.config["hidden_size"] * (attention + mlp))

    def _width(self, heads: str) -> int:
        """Returns the total width of these heads, summed over the layers."""
        return int(self.config[heads] * self.config["head_dim"] * self.config["num_hidden_layers"])


@contextmanager
def watching_idleness(uuid: str) -> Iterator[list[float]]:
    """Yields a list that receives the GPU's idle fraction, as nvidia-smi reports it over the block's middle half."""
    command = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    result: list[float] = []
    with subprocess.Popen([*command, "--loop-ms=100"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield result
        finally:
            watcher.terminate()
        samples = [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]
    if middle := samples[len(samples) // 4 : -(len(samples) // 4)]:
        result.append(1 - mean(middle) / 100)
