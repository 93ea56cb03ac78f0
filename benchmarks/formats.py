"""Measures each GGUF type's size in memory and its matmul speed on one thread, with random weights."""

import argparse
import time
from collections.abc import Callable
from typing import Final

import numpy as np

from benchmarks.entry import run_main
from headrace.backends.backend import Batch, KvShape, LogitsRequest
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import Context, HeadShape, Norm, Tensor
from headrace.backends.quantized import NVFP4, Quantized
from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.sampling import Sampler
from headrace.core.step import PAGE_TOKENS
from headrace.models.loading.gguf.blocks import TYPES, unpack

WIDTH: Final = 4096  # of the square matrices
# For each number of rows, the number of matrices that a step multiplies. One row reads more than fits in any cache.
MATRICES: Final = {1: 24, 16: 4, 192: 1}
MAX_ROWS: Final = max(MATRICES)
BASELINE: Final = "Q4_K"


def random_matrix(name: str) -> tuple[Quantized, float]:
    """Returns a matrix of this type, and its bits per weight in a file."""
    rng = np.random.default_rng(0)
    if name == "NVFP4":
        codes, factors = (rng.integers(8, 16, (WIDTH, WIDTH // each), np.uint8) for each in (1, NVFP4.block))
        return Quantized(NVFP4, codes, np.ones((WIDTH, 1), np.float32), factors=factors), 4.5
    kind = next(each for each in TYPES.values() if each.name == name)
    assert kind.block_format is not None
    blocks = rng.integers(256, size=(WIDTH, WIDTH // kind.block_size * kind.block.itemsize), dtype=np.uint8).view(
        kind.block
    )
    for field in {"scale", "offset", "minimum", "exponent"}.intersection(kind.block.names or ()):
        blocks[field] = 120 if field == "exponent" else 0.001
    return unpack(blocks, kind.block_format), 8 * kind.block.itemsize / kind.block_size


def make_steps(backend: CpuBackend, values: Quantized) -> dict[int, Callable[[], object]]:
    """Returns a function that runs a step, for each number of rows."""
    ops = backend.ops
    matrices = [ops.matrix([values]) for _ in range(max(MATRICES.values()))]
    table = ops.matrix([np.random.default_rng(0).normal(size=(2, WIDTH)).astype(np.float32)])
    norm = Norm(ops.vector(np.ones(WIDTH, np.float32)), 1e-5)
    limits = Limits(MAX_ROWS, (PoolSpec(MAX_ROWS),), 1, MAX_ROWS)
    pages = np.arange(MAX_ROWS // PAGE_TOKENS, dtype=np.int32).reshape(1, 1, -1)

    def make_step(rows: int) -> Callable[[], object]:
        def forward(context: Context) -> Tensor:
            x = ops.embed(context, table)
            for matrix in matrices[: MATRICES[rows]]:
                x = ops.linear(ops.rms_norm(x, norm), matrix)
            return ops.linear(ops.rms_norm(ops.select_logits_rows(context, x), norm), table)

        compiled = backend.compile(forward, KvShape.uniform(1, HeadShape(1, 1, 2)), limits)
        zero, requests = np.zeros(1, np.int32), [LogitsRequest(row, Sampler()) for row in range(rows)]
        batch = Batch(np.zeros(rows, np.int32), np.array([0, rows], np.int32), zero, zero, pages, requests)
        return lambda: compiled.launch(batch).wait()

    return {rows: make_step(rows) for rows in MATRICES}


def cpu_seconds(step: Callable[[], object]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def main() -> None:
    names = [*(kind.name for kind in TYPES.values() if kind.block_format), "NVFP4"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    arguments = parser.parse_args()
    backend = CpuBackend(1)
    baseline = make_steps(backend, random_matrix(BASELINE)[0])
    print(f"Billions of multiply-adds per second with {backend.instruction_set}, and the ratio to {BASELINE}'s:\n")
    print("| Type | Bits in a file | Bits in memory |", " | ".join(f"Rows: {rows}" for rows in MATRICES), "|")
    print("|---" + "|---:" * (2 + len(MATRICES)) + "|")
    for name in arguments.types:
        values, file_bits = random_matrix(name)
        cells = [name, f"{file_bits:.2f}", f"{values.scheme.bits_per_weight:.2f}"]
        for rows, step in make_steps(backend, values).items():
            rounds = [(cpu_seconds(step), cpu_seconds(baseline[rows])) for _ in range(arguments.rounds)]
            seconds, baseline_seconds = np.min(rounds, axis=0)
            cells.append(f"{rows * MATRICES[rows] * WIDTH**2 / seconds / 1e9:.0f} ({baseline_seconds / seconds:.2f}x)")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    run_main(main)
