"""Builds HiSparse and its two pools from the launch arguments, which are validated before the weights are loaded."""

import logging
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.backends.backend import Backend, KvShape
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.features.hisparse.cache_manager import HostOffloadManager
from headrace.features.hisparse.connector import HiSparse
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.limits import format_bytes
from headrace.runner.load import Footprint, ModelLoader, load_model
from headrace.runner.model import LoadedModel
from headrace.runner.shard_spec import ShardSpec
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.plugin import Start
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

_BUFFER_PER_TOP_K: Final = 2


class HiSparseConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """`--hisparse-config`, under SGLang's names."""

    top_k: int | None = None
    device_buffer_size: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    host_to_device_ratio: Annotated[float, Meta(ge=1, le=1024)] = 8
    swap_in_block_size: int | None = None  # tunes a kernel of SGLang's, and has no effect


def check_hisparse(args: ModelArgs) -> None:
    """Raises `LaunchError` if `--hisparse-config` is malformed."""
    if args.enable_hisparse:
        _settings(args)
    elif args.hisparse_config:
        logger.warning("--hisparse-config has no effect without --enable-hisparse")


def hisparse_loader(args: ModelArgs, usual: ModelLoader) -> ModelLoader:
    return load_with_host_pool if args.enable_hisparse else usual


def hisparse_cache_manager(config: SchedulerConfig) -> HostOffloadManager | None:
    return HostOffloadManager(config) if config.limits.max_device_tokens else None


def build_hisparse(model: LoadedModel, start: Start, scheduler: Scheduler) -> HiSparse | None:
    return HiSparse(lambda: model.pools, start, scheduler) if model.info.limits.max_device_tokens else None


def load_with_host_pool(args: ModelArgs, backend: Backend | None, beside: Footprint) -> LoadedModel:
    """Loads the model. The usual KV pool becomes the device pool, sized to leave memory for the host pool."""
    settings, config = _settings(args), open_checkpoint(args).config
    kv = config.architecture.kv
    assert kv.indexer is not None, "open_checkpoint refuses HiSparse without an indexer"
    ratio, buffer = settings.host_to_device_ratio, _buffer(settings, kv.indexer.top_k)
    more = int(ratio * kv.bytes_per_token) - kv.index_bytes_per_token
    model = load_model(
        args, backend, replace(beside, kv_per_token=beside.kv_per_token + more), _PoolSplit(ratio, buffer)
    )
    _log(model.info.limits, kv)
    return model


class _PoolSplit(ShardSpec):
    def __init__(self, ratio: float, buffer: int) -> None:
        self._ratio = ratio
        self._buffer = buffer

    def agree_on_limits(self, limits: Limits) -> Limits:
        device = limits.max_total_tokens
        host = round(pages_for(device) * self._ratio) * PAGE_TOKENS
        return replace(limits, max_total_tokens=host, max_device_tokens=device, device_buffer=self._buffer)


def _settings(args: ModelArgs) -> HiSparseConfig:
    try:
        return msgspec.convert(args.hisparse_config, HiSparseConfig, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(f"--hisparse-config: {error}") from None


def _buffer(settings: HiSparseConfig, chosen: int) -> int:
    if settings.top_k not in (None, chosen):
        raise LaunchError(f"--hisparse-config: top_k is {settings.top_k}, but the model's index_topk is {chosen}")
    buffer = settings.device_buffer_size or _BUFFER_PER_TOP_K * chosen
    if buffer < chosen:
        raise LaunchError(
            f"--hisparse-config: device_buffer_size {buffer} is less than the model's index_topk {chosen}"
        )
    return buffer


def _log(limits: Limits, kv: KvShape) -> None:
    host, device, index = limits.max_total_tokens, limits.max_device_tokens, kv.index_bytes_per_token
    latent = kv.bytes_per_token - index
    sizes = map(format_bytes, (device * latent, host * index))
    logger.info("HiSparse's device pool: %d tokens, up to %s, and %s of index keys", device, *sizes)
    logger.info("HiSparse's host pool: %d tokens, up to %s", host, format_bytes(host * latent))
    logger.info("A decoding request keeps up to %d tokens on the device. The prefix cache is off", limits.device_buffer)
