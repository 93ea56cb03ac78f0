"""Builds HiCache from the launch arguments."""

import logging
import os
from pathlib import Path
from typing import Final

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.step import pages_for
from headrace.features.hicache.connector import CacheSource, HiCache
from headrace.features.hicache.file_backend import FileBackend
from headrace.features.hicache.host_cache import HostCache
from headrace.runner.host import available_memory
from headrace.runner.limits import format_bytes
from headrace.runner.model import LoadedModel
from headrace.scheduler.plugin import Start
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

FOLDER_VARIABLE: Final = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
_GPU_RATIO: Final = 2.0  # the host cache's default size on a GPU, as a multiple of the KV pools' size
_BUFFER_BYTES: Final = 256 << 20  # the size of the write buffer when only files keep KV
_STATES_PER_CHUNK: Final = 2  # the recurrent states that a prefill chunk typically saves


def open_file_backend(args: ModelArgs) -> FileBackend | None:
    """Opens the file backend, if any. Called before the weights are loaded, so that a bad launch fails quickly."""
    if not args.enable_hierarchical_cache:
        return None
    if not args.hicache_storage_size:
        return None
    default = os.environ.get(FOLDER_VARIABLE) or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace", "kv")
    path = args.hicache_storage_dir or default
    try:
        file_backend = FileBackend(Path(path).expanduser().absolute(), args.hicache_storage_size)
    except (OSError, ValueError, RuntimeError) as error:
        raise LaunchError(f"KV cannot be kept in {str(path)!r}: {error}; give another --hicache-storage-dir") from error
    logger.info("KV in %s: %s of %s", path, format_bytes(file_backend.nbytes), format_bytes(args.hicache_storage_size))
    return file_backend


def build_hicache(
    args: ModelArgs, model: LoadedModel, file_backend: FileBackend | None, start: Start, scheduler: Scheduler
) -> HiCache | None:
    if not args.enable_hierarchical_cache:
        return None
    limits = model.info.limits
    chunk_bytes = sum(
        pool.layout.page_bytes * (_STATES_PER_CHUNK if spec.state_slots else pages_for(limits.chunked_prefill_size))
        for pool, spec in zip(model.pools, limits.pools, strict=True)
    )
    if capacity := _host_bytes(args, model):
        # Every page reaches the files through the host cache, which must then hold at least two prefill chunks.
        host_cache = HostCache(max(capacity, 2 * chunk_bytes) if file_backend else capacity, file_backend)
        logger.info("KV in host memory: up to %s", format_bytes(host_cache.capacity))
    elif file_backend:
        host_cache = HostCache(max(_BUFFER_BYTES, 2 * chunk_bytes), file_backend, keeps=False)
    else:
        raise LaunchError("--enable-hierarchical-cache has nowhere to keep KV; raise --hicache-storage-size")
    source = CacheSource(lambda: model.pools, model.provenance.digest, model.provenance.adapter)
    return HiCache(source, host_cache, start, scheduler)


def _host_bytes(args: ModelArgs, model: LoadedModel) -> int:
    """Returns the host cache's size. A CPU's KV pool is already in host memory, so there the default is 0."""
    available = available_memory() // args.dp_size
    if not args.hicache_size and args.hicache_ratio is None:
        return min(int(_GPU_RATIO * model.info.kv_bytes), available // 2) if model.info.device == "cuda" else 0
    requested = int(args.hicache_size * 1e9 or (args.hicache_ratio or 0) * model.info.kv_bytes)
    if requested > available:
        flag = "--hicache-size" if args.hicache_size else "--hicache-ratio"
        raise LaunchError(
            f"{flag} asks for {format_bytes(requested)}, and the host has {format_bytes(available)} available"
        )
    return requested
