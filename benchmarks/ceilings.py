"""Roofline estimates: the token rate that the hardware allows a model with 16-bit weights."""

from functools import cache
from pathlib import Path

import msgspec

from benchmarks import peer
from headrace.clients.bench.workloads import Workload


class Probe(msgspec.Struct, frozen=True):
    """The machine's measured memory bandwidth and arithmetic rates."""

    read_gb_s: float
    fp32_gflop_s: float
    bf16_gflop_s: float | None = None


class Shape(msgspec.Struct, frozen=True):
    """The dimensions of a Llama-like model, as its `config.json` gives them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None

    @property
    def query_width(self) -> int:
        return self.head_dim * self.num_attention_heads if self.head_dim else self.hidden_size

    @property
    def key_width(self) -> int:
        return self.query_width // self.num_attention_heads * (self.num_key_value_heads or self.num_attention_heads)

    @property
    def layer_weights(self) -> int:
        widths = 2 * self.query_width + 2 * self.key_width + 3 * self.intermediate_size
        return self.num_hidden_layers * self.hidden_size * widths

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def kv_bytes_per_token(self) -> int:
        return self.num_hidden_layers * 2 * self.key_width * 2

    def operations(self, start: int, end: int) -> float:
        """Returns the FLOPs of a forward pass over positions `start` to `end`, including attention."""
        attention = 4 * self.num_hidden_layers * self.query_width * (start + end) / 2
        return (end - start) * (2 * self.layer_weights + attention)


def ceiling(shape: Shape, workload: Workload, probe: Probe) -> float:
    """Returns the best possible tokens/s. Single-stream decode is memory-bound, and all else is compute-bound.

    A shared prefix is counted once.
    """
    prefix = workload.common_prefix
    if workload.clients == 1 and not workload.rates_prompt:
        read = 2 * (shape.layer_weights + shape.head_weights) + prefix * shape.kv_bytes_per_token
        return probe.read_gb_s * 1e9 / read
    each = shape.operations(prefix, workload.prompt + workload.output) + 2 * shape.head_weights * workload.output
    return probe.fp32_gflop_s * 1e9 * workload.rated_tokens / (shape.operations(0, prefix) + workload.requests * each)


def take_probe(threads: int) -> Probe:
    return msgspec.json.decode(peer.run(_built_probe(), threads), type=Probe)


@cache
def _built_probe() -> Path:
    source, program = Path(__file__).with_name("probe.c"), peer.cache_folder() / "probe"
    peer.run("cc", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", program)
    return program
