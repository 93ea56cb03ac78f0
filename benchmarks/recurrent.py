"""Measures a recurrent hybrid on the CPU: four layers of Qwen3.5-35B-A3B's shape, with random weights.

It reports how close one stream comes to the memory bandwidth, and the share of a prefill that the gated delta net takes
between its projections. That share is the time saved by a second forward pass, which leaves the operation out.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, Final, cast

import numpy as np

from benchmarks.ceilings import take_probe
from benchmarks.entry import run_main
from headrace.backends.backend import Batch, CompiledModel, LogitsRequest
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import Context, Ops, Tensor
from headrace.backends.recurrent import NO_STATE, RecurrentInputs
from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.info import Limits
from headrace.core.sampling import Sampler
from headrace.core.step import pages_for
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.weights.loader import Weights
from headrace.models.weights.parameters import MatrixParameter
from headrace.models.weights.storage import precision_of
from headrace.runner.host import usable_threads

EXPERTS, TOP_K, VOCABULARY, VALUE_HEADS, HEAD_SIZE = 64, 8, 24_832, 32, 128
# The published model has 256 experts, and ten times the layers and the vocabulary. A token does the same work in each
# layer here, and the LM head is the same share of the bytes that it reads.
CONFIG: Final = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "vocab_size": VOCABULARY,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": HEAD_SIZE,
    "linear_value_head_dim": HEAD_SIZE,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
PROMPT_TOKENS, DECODE_TOKENS = 512, 48
LIMITS: Final = Limits(
    PROMPT_TOKENS, (PoolSpec(PROMPT_TOKENS), PoolSpec(0, CacheKind.RECURRENT, state_slots=1)), 1, PROMPT_TOKENS
)


class _OptionalRecurrence:
    """The backend's operations. While `skips` is set, a gated delta net just returns some columns of its input."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.skips = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def gated_delta_net(self, context: Context, qkvz: Tensor, *others: Any) -> Tensor:
        if self.skips:
            return self._ops.slice_columns(qkvz, 0, VALUE_HEADS * HEAD_SIZE)
        return self._ops.gated_delta_net(context, qkvz, *others)


def load(threads: int, quantization: Any) -> tuple[CompiledModel, CompiledModel, float]:
    """Returns the model, the model without its recurrence, and the bytes of weights and state that a token reads."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        args = ModelArgs(model_path=folder, load_format="dummy", quantization=quantization)
        checkpoint = open_checkpoint(args)
    architecture, backend = checkpoint.config.architecture, CpuBackend(threads)
    ops = _OptionalRecurrence(backend.ops)
    weights = Weights(cast(Ops, ops), checkpoint.open_tensors(), precision_of(args, needs_range=False))
    forward = architecture.build(weights)
    whole = backend.compile(forward, architecture.kv, LIMITS)
    ops.skips = True
    weight_bytes = sum(
        parameter.nbytes * (TOP_K / EXPERTS if ".experts." in name else 1)
        for name, parameter in weights.parameters.items()
        if isinstance(parameter, MatrixParameter) and "embed_tokens" not in name
    )
    state_bytes = architecture.kv.groups[1].bytes_per_slot
    return whole, backend.compile(forward, architecture.kv, LIMITS), weight_bytes + state_bytes


def step_seconds(model: CompiledModel, start: int, count: int) -> float:
    tokens = np.random.default_rng(start).integers(VOCABULARY, size=count, dtype=np.int32)
    bounds, starts, batch_slots = (np.array(each, np.int32) for each in ([0, count], [start], [0]))
    tables = np.tile(np.arange(pages_for(PROMPT_TOKENS), dtype=np.int32), (2, 1, 1))
    batch = Batch(tokens, bounds, starts, batch_slots, tables, [LogitsRequest(count - 1, Sampler())])
    batch.group_inputs[1] = RecurrentInputs.of([0 if start else NO_STATE], [0])
    began = time.perf_counter()
    model.launch(batch).wait()
    return time.perf_counter() - began


def run_round(whole: CompiledModel, without: CompiledModel, token_bytes: float, threads: int) -> tuple[float, ...]:
    """Returns a row of the table that `main` prints."""
    limit = take_probe(threads).read_gb_s
    rate = 1 / median(step_seconds(whole, position, 1) for position in range(DECODE_TOKENS))
    prefill, rest = step_seconds(whole, 0, PROMPT_TOKENS), step_seconds(without, 0, PROMPT_TOKENS)
    used = rate * token_bytes / 1e9
    return rate, used, limit, used / limit, PROMPT_TOKENS / prefill, 1 - rest / prefill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", help="as for `headrace serve`; the default is bfloat16 weights")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_threads()[0])
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    whole, without, token_bytes = load(arguments.threads, arguments.quantization)
    for model in whole, without:
        step_seconds(model, 0, PROMPT_TOKENS)  # the first step pays for touching its memory
    print(f"Each token reads {token_bytes / 1e6:.0f} MB of weights and state.\n")
    print("| Round | Decode, tokens/s | Read, GB/s | Memory's limit, GB/s | Share | Prefill, tokens/s | Recurrence |")
    print("|---|" + "---:|" * 6)
    row, rounds = "| {} | {:.1f} | {:.1f} | {:.1f} | {:.0%} | {:.0f} | {:.1%} |", []
    for index in range(arguments.rounds):
        rounds.append(run_round(whole, without, token_bytes, arguments.threads))
        print(row.format(index + 1, *rounds[-1]), flush=True)
    print(row.format("Median", *map(median, zip(*rounds, strict=True))))


if __name__ == "__main__":
    run_main(main)
