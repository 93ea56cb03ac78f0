"""Compiles what the backend would launch on a given GPU, for a real model's shape, and runs none of it.

    python -m tests.backends.cuda.ahead_of_time sm_90 llama-3.1-8b [deterministic]

It prints a line of JSON for each kernel. Tensors have shapes and no contents, so any machine will do.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import msgspec
import numpy as np
import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from headrace.backends.backend import Batch, LogitsRequest
from headrace.backends.cuda import CudaBackend, quantization
from headrace.backends.cuda.device import GpuSpec
from headrace.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32
from headrace.backends.recurrent import RecurrentInputs
from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.info import Limits
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import LogitEdits, pages_for
from headrace.models.families.llama import Llama
from headrace.models.families.qwen import Qwen2, Qwen3
from headrace.models.weights.loader import Weights
from headrace.models.weights.storage import DTYPES, Precision
from tests.backends.cpu.rig import limits_for
from tests.backends.cuda.model_shapes import MODEL_SHAPES, VISION_KV, RecurrentModelShape, vision_encoder

GPU_SPECS = {
    "sm_80": GpuSpec("A100", 108, 163 << 10),
    "sm_89": GpuSpec("L4", 58, 99 << 10),
    "sm_90": GpuSpec("H100", 132, 227 << 10),
}
FIELDS = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
# Sampling kernels are slow to compile and depend on the vocabulary alone, so the models of one GPU share one.
MODELS = {
    "llama-3.1-8b": (Llama, BFLOAT16, (128256, 4096, 14336, 32, 8, 128)),
    "qwen2.5-7b": (Qwen2, BFLOAT16, (128256, 3584, 18944, 28, 4, 128)),
    "qwen3-0.6b": (Qwen3, BFLOAT16, (151936, 1024, 3072, 16, 8, 128)),
    "odd-float16": (Llama, FLOAT16, (32001, 3200, 8640, 32, 32, 100)),
    "wide-float32": (Llama, FLOAT32, (151936, 576, 1536, 9, 3, 256)),
}
LIMITS = Limits(32768, (PoolSpec(3 << 20),), 300, chunked_prefill_size=8192, max_adapters=256)
STATE_POOL = PoolSpec(0, CacheKind.RECURRENT, state_slots=600, max_draft_tokens=4)


class ShapesOnly:
    """A `CudaDevice` of tensors without contents."""

    torch_device = torch.device("meta")

    def __init__(self, spec):
        self.spec = spec

    def activate(self):
        pass

    def release(self):
        pass

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def copy(self, target, source):
        if source.is_meta and target.numel() < 1 << 16:  # larger results are never read
            target.fill_(1)

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: None)

    def capture(self, work):
        result = work()
        return lambda: result


class Blank:
    def __init__(self, dtype):
        self.dtype = dtype

    def __contains__(self, name):
        return False

    def read(self, name, shape):
        return np.broadcast_to(np.zeros((), self.dtype if len(shape) == 2 else FLOAT32), shape)


def compile_instead_of_running(capability):
    """Returns the dict that collects each distinct kernel."""
    target, kernels, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(function, *args, grid, warmup, **kwargs):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), f"{function} has the grid {grid}"
        assert all(arg.storage_offset() * arg.itemsize % 16 == 0 for arg in args if isinstance(arg, torch.Tensor))
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return kernels


def build(spec, model, deterministic):
    """Returns the function that runs a batch."""
    backend = CudaBackend(spec, deterministic=deterministic, graph_limit=256)
    quantization.on_host = lambda values: torch.empty(
        values.shape, dtype=quantization.DTYPES[values.dtype.name], device="meta"
    )
    if model == "vision-encoder":
        return partial(backend.compile_encoder([vision_encoder(backend.ops)], VISION_KV, LIMITS).run, 0)
    if shape := MODEL_SHAPES.get(model):
        limits = limits_for(shape.kv, replace(LIMITS, max_adapters=0))
        if shape.kv.groups[-1].state:
            limits = replace(limits, pools=(limits.pools[0], STATE_POOL))
        return backend.compile(shape.build(backend.ops), shape.kv, limits).launch
    family, dtype, sizes = MODELS[model]
    config = dict(zip(FIELDS.split(), sizes, strict=True), num_hidden_layers=2, max_position_embeddings=32768)
    architecture = msgspec.convert(config, family)
    forward = architecture.build(Weights(backend.ops, Blank(dtype), Precision(DTYPES[dtype.name])))
    return backend.compile(forward, architecture.kv, limits_for(architecture.kv, LIMITS)).launch


def traffic(random):
    """Batches of every size and kind."""
    tables = np.zeros((2, LIMITS.max_running_requests, pages_for(LIMITS.context_length)), np.int32)
    for _ in range(60):
        prompts = random.integers(2, 2 ** random.integers(2, 12), random.integers(0, 4))
        counts = np.concatenate([np.ones(int(2 ** random.uniform(0, 8.2)), int), prompts])
        bounds = np.cumsum([0, *counts], dtype=np.int32)
        starts = random.integers(0, 2 ** random.integers(1, 15), len(counts), np.int32)
        sampler = Sampler(random.choice([0, 0.7]), int(random.choice([0, 1, 16])), random.choice([1, 0.9]))
        options = LogprobOptions(int(random.choice([0, 1, 5, 16])), (3,) * random.integers(3))
        edits = LogitEdits([1] * random.integers(3), allowed=b"\1" if random.integers(2) else None)
        logits_indexes = range(bounds[-1]) if random.integers(8) == 0 else (bounds[1:] - 1)[random.integers(2) :]
        logits_requests = [LogitsRequest(int(index), sampler, options, edits) for index in logits_indexes]
        batch_slots = np.arange(len(counts), dtype=np.int32)
        adapters = random.integers(0, 257, len(counts), np.int32) if random.integers(2) else None
        yield Batch(
            np.zeros(bounds[-1], np.int32),
            bounds,
            starts,
            batch_slots,
            tables,
            logits_requests,
            [0, 1],
            adapters=adapters,
        )


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "tensor_cores": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
        "pipelined": "cp.async" in ptx,
    }


def main(spec, model, mode="fast"):
    kernels = compile_instead_of_running(int(spec.removeprefix("sm_")))
    run = build(ShapesOnly(GPU_SPECS[spec]), model, mode == "deterministic")
    warmed = set(kernels)
    for batch in traffic(np.random.default_rng(0)):
        if model == "vision-encoder":  # It has one cache group.
            batch = replace(batch, page_tables=batch.page_tables[:1])
        if isinstance(MODEL_SHAPES.get(model), RecurrentModelShape):
            slots = batch.batch_slots.tolist()
            checkpoints = [(sequence, 1, len(slots) + sequence) for sequence in slots[::3]]
            batch.group_inputs[1] = RecurrentInputs.of(slots, slots, [slot % 5 for slot in slots], None, checkpoints)
        run(batch if model in MODELS else replace(batch, adapters=None))
    for key, kernel in kernels.items():
        print(json.dumps(describe(kernel) | {"warmed": key in warmed, "limit": GPU_SPECS[spec].shared_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
