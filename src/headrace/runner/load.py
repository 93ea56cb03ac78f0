"""From launch arguments to a runner. Whatever can be refused is refused before the weights are read."""

import logging
import time
from collections.abc import Set
from pathlib import Path

from headrace.backends.backend import Backend
from headrace.core.config import ServerArgs
from headrace.core.errors import LaunchError
from headrace.core.info import EngineInfo
from headrace.core.step import StepRunner
from headrace.models.config import read_config
from headrace.models.source import locate, tokenizer_folder
from headrace.models.tensors import Safetensors, weight_files
from headrace.models.weights import Weights, bytes_per_value
from headrace.runner.host import available_memory, usable_threads
from headrace.runner.limits import Memory, format_bytes, resolve_limits
from headrace.runner.runner import ModelRunner

logger = logging.getLogger(__name__)


def load_runner(args: ServerArgs, backend: Backend | None = None) -> tuple[StepRunner, EngineInfo]:
    source = locate(args.model_path, args.revision, lambda folder: ["config.json", *weight_files(folder)])
    config = read_config(source.folder, args.json_model_override_args)
    tokenizer = _tokenizer_folder(args)
    source.fetch(weight_files(source.folder))
    architecture, kv = config.architecture, config.architecture.kv
    started = time.monotonic()
    tensors = Safetensors(source.folder)
    memory = Memory(available_memory(), tensors.count_values() * bytes_per_value(args.dtype), kv.bytes_per_token)
    limits = resolve_limits(args, architecture.rope.context_length, memory)
    backend = backend or _cpu_backend(args.threads)
    weights = Weights(backend.ops, tensors, args.dtype)
    try:
        runner = ModelRunner(backend.compile(architecture.build(weights), kv, limits), limits)
    except MemoryError as error:
        raise LaunchError(
            "out of memory while loading: lower --max-total-tokens, --max-running-requests or --chunked-prefill-size"
        ) from error
    _warn_of_unused(tensors.unread)
    size, seconds = format_bytes(weights.nbytes), time.monotonic() - started
    logger.info("Loaded %s: %s, %s of %s, in %.1f s", args.model_path, config.name, size, weights.dtype, seconds)
    return runner, EngineInfo(
        model=config.info(weights.dtype, weights.nbytes),
        limits=limits,
        tokenizer_folder=str(tokenizer),
        device="cpu",
        accelerator=backend.description,
        kv_bytes=limits.max_total_tokens * kv.bytes_per_token,
    )


def _tokenizer_folder(args: ServerArgs) -> Path:
    name = args.tokenizer_path or args.model_path
    return tokenizer_folder(name, args.revision if name == args.model_path else None)


def _cpu_backend(threads: int | None) -> Backend:
    from headrace.backends.cpu import CpuBackend

    threads, reason = (threads, "--threads") if threads else usable_threads()
    backend = CpuBackend(threads)
    logger.info("Instruction set: %s (the best that this CPU has)", backend.instruction_set)
    logger.info("Threads: %d (%s)", backend.threads, reason)
    return backend


def _warn_of_unused(names: Set[str]) -> None:
    # Older checkpoints save their rotary frequencies, which the config determines.
    if unused := sorted(name for name in names if not name.endswith("rotary_emb.inv_freq")):
        logger.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
