"""From launch arguments to a runner. Whatever can be refused is refused before the weights are read."""

import logging
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from headrace.backends.backend import Accelerator, Backend, EmbeddingBackend, KvShape
from headrace.core.config import ServerArgs
from headrace.core.errors import LaunchError
from headrace.core.info import EmbeddingInfo, EngineInfo, Limits
from headrace.core.step import StepRunner
from headrace.models.architecture import Architecture
from headrace.models.config import read_config
from headrace.models.dummy import DummyTensors
from headrace.models.source import locate, tokenizer_folder
from headrace.models.storage import precision_of
from headrace.models.tensors import Safetensors, weight_files
from headrace.models.weights import Weights
from headrace.runner.device import resolve_device
from headrace.runner.embedding import EmbeddingRunner
from headrace.runner.host import available_memory, usable_threads
from headrace.runner.limits import (
    Memory,
    format_bytes,
    gpu_defaults,
    pool_pages,
    resolve_limits,
    widest_limits,
    with_room_for_whole_prompts,
)
from headrace.runner.runner import ModelRunner

logger = logging.getLogger(__name__)

_DEFAULT_GRAPH_LIMIT: Final = 512
# What older checkpoints save although the config determines it, and the heads that an embedding does without.
_OFTEN_UNUSED: Final = (
    "rotary_emb.inv_freq",
    "position_ids",
    "pooler.dense.weight",
    "pooler.dense.bias",
    "lm_head.weight",
)

Tensors = Safetensors | DummyTensors


def load_runner(args: ServerArgs, backend: Backend | None = None) -> tuple[StepRunner, EngineInfo]:
    if backend is None and resolve_device(args) == "cuda":
        backend = _cuda_backend(args)
    dummy = args.load_format == "dummy"
    source = locate(args.model_path, args.revision, lambda at: ["config.json", *([] if dummy else weight_files(at))])
    config = read_config(source, args.json_model_override_args, args.is_embedding)
    if config.embedding and isinstance(backend, Accelerator):
        raise LaunchError("embedding models do not run on the cuda backend; use --device cpu")
    tokenizer, architecture = _tokenizer_folder(args), config.architecture
    if not dummy:
        source.fetch(weight_files(source.folder))
    started = time.monotonic()
    tensors = DummyTensors(architecture, args.dtype) if dummy else Safetensors(source.folder)
    if isinstance(backend, Accelerator):
        runner, limits, weights = _load_on_gpu(args, architecture, tensors, backend)
    else:
        backend = backend or _cpu_backend(args.threads)
        runner, limits, weights = _load_on_host(args, architecture, tensors, backend, config.embedding)
    if isinstance(tensors, Safetensors):
        _warn_of_unused(tensors.unread)
    else:
        logger.warning("The weights are random (--load-format dummy), so answers mean nothing")
    size, seconds = format_bytes(weights.nbytes), time.monotonic() - started
    logger.info("Loaded %s: %s, %s of %s, in %.1f s", args.model_path, config.name, size, weights.dtype, seconds)
    return runner, EngineInfo(
        model=config.info(weights.dtype, weights.nbytes),
        limits=limits,
        tokenizer_folder=str(tokenizer),
        device="cuda" if isinstance(backend, Accelerator) else "cpu",
        accelerator=backend.description,
        kv_bytes=limits.max_total_tokens * _kv_shape(args, architecture).bytes_per_token,
    )


def _load_on_host(
    args: ServerArgs, architecture: Architecture, tensors: Tensors, backend: Backend, embedding: EmbeddingInfo | None
) -> tuple[StepRunner, Limits, Weights]:
    # An embedding model's own limit is only a default: --context-length may go up to what its positions allow.
    context = embedding.max_tokens if embedding and not args.context_length else architecture.rope.context_length
    if embedding and embedding.whole_prompts:
        args = with_room_for_whole_prompts(args, context)
    kv, weights = _kv_shape(args, architecture), Weights(backend.ops, tensors, precision_of(args))
    memory = Memory(available_memory(), precision_of(args).nbytes(tensors.count_values()), kv.bytes_per_token)
    limits = resolve_limits(args, context, memory)
    with _if_out_of_memory("lower --max-total-tokens, --max-running-requests or --chunked-prefill-size"):
        forward = architecture.build(weights)
        if embedding is None:
            return ModelRunner(backend.compile(forward, kv, limits), limits), limits, weights
        assert isinstance(backend, EmbeddingBackend)
        return EmbeddingRunner(backend.compile_embedder(forward, kv, limits), limits), limits, weights


def _load_on_gpu(
    args: ServerArgs, architecture: Architecture, tensors: Tensors, gpu: Accelerator
) -> tuple[StepRunner, Limits, Weights]:
    """The pool takes what is left once the weights are in place and the largest step has run."""
    kv, context = _kv_shape(args, architecture), architecture.rope.context_length
    weights = Weights(gpu.ops, tensors, precision_of(args))
    with _if_out_of_memory("free the GPU's memory, or choose another with --base-gpu-id"):
        available = gpu.free_memory()
        defaults = gpu_defaults(available)
        widest = widest_limits(args, context, defaults)
        expected = precision_of(args).nbytes(tensors.count_values())
        pool_pages(args, Memory(available, expected, kv.bytes_per_token, working=0), widest)
        forward = architecture.build(weights)
    logger.info("Device: %s. Compiling its kernels, which is slow only the first time", gpu.description)
    with _if_out_of_memory("lower --chunked-prefill-size or --max-running-requests"):
        working = gpu.working_memory(forward, kv, widest)
    memory = Memory(available, available - gpu.free_memory(), kv.bytes_per_token, working)
    limits = resolve_limits(args, context, memory, defaults)
    with _if_out_of_memory("lower --mem-fraction-static, --max-total-tokens or --cuda-graph-max-bs"):
        program = gpu.compile(forward, kv, limits)
    return ModelRunner(program, limits, 1 if args.disable_overlap_schedule else 2), limits, weights


def _kv_shape(args: ServerArgs, architecture: Architecture) -> KvShape:
    return replace(architecture.kv, int8=args.kv_cache_dtype == "int8")


@contextmanager
def _if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise LaunchError(f"out of memory while loading: {advice}") from error


def _tokenizer_folder(args: ServerArgs) -> Path:
    name = args.tokenizer_path or args.model_path
    return tokenizer_folder(name, args.revision if name == args.model_path else None)


def _cuda_backend(args: ServerArgs) -> Accelerator:
    from headrace.backends.cuda import CudaBackend, open_gpu

    graph_limit = 0 if args.disable_cuda_graph else args.cuda_graph_max_bs or _DEFAULT_GRAPH_LIMIT
    return CudaBackend(
        open_gpu(args.base_gpu_id), deterministic=args.enable_deterministic_inference, graph_limit=graph_limit
    )


def _cpu_backend(threads: int | None) -> Backend:
    from headrace.backends.cpu import CpuBackend

    threads, reason = (threads, "--threads") if threads else usable_threads()
    backend = CpuBackend(threads)
    logger.info("Instruction set: %s (the best that this CPU has)", backend.instruction_set)
    logger.info("Threads: %d (%s)", backend.threads, reason)
    return backend


def _warn_of_unused(names: Set[str]) -> None:
    if unused := sorted(name for name in names if not name.endswith(_OFTEN_UNUSED)):
        logger.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
