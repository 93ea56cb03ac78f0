"""Builds HiSparse and its two pools from the launch arguments, which are validated before the weights are loaded."""

import logging
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from headrace.backends.backend import Backend, CacheGroup
from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from headrace.features.hisparse.connector import HiSparse
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.limits import format_bytes
from headrace.runner.load import Footprint, HostOffload, ModelLoader, load_model
from headrace.runner.model import LoadedModel
from headrace.scheduler.plugin import Start
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

_BUFFER_PER_TOP_K: Final = 2  # the default size of a request's device buffer, as a multiple of the model's top-k


class HiSparseConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """`--hisparse-config`, under SGLang's names."""

    top_k: int | None = None
    device_buffer_size: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    host_to_device_ratio: Annotated[float, Meta(ge=1, le=1024)] = 8
    swap_in_block_size: int | None = None  # a setting for one of SGLang's kernels, which is accepted and ignored


def check_hisparse(args: ModelArgs) -> None:
    """Raises `LaunchError` if `--hisparse-config` is malformed."""
    if args.enable_hisparse:
        _settings(args)
    elif args.hisparse_config:
        logger.warning("--hisparse-config has no effect without --enable-hisparse")


def hisparse_loader(args: ModelArgs, usual: ModelLoader) -> ModelLoader:
    return load_with_host_pool if args.enable_hisparse else usual


def build_hisparse(model: LoadedModel, start: Start, scheduler: Scheduler) -> HiSparse | None:
    if all(pool.kind is not CacheKind.HOST_OFFLOADED for pool in model.info.limits.pools):
        return None
    host_group = model.config.architecture.kv.sparse_group
    assert host_group is not None
    return HiSparse(lambda: model.pools, host_group, start, scheduler)


def load_with_host_pool(args: ModelArgs, backend: Backend | None, reserved: Footprint) -> LoadedModel:
    """Loads the model with two KV pools for its sparse-attention layers: one in host memory and one on the device."""
    settings, kv = _settings(args), open_checkpoint(args).config.architecture.kv
    assert kv.sparse_group is not None, "open_checkpoint refuses HiSparse without an indexer"
    group = kv.groups[kv.sparse_group]
    assert group.indexer
    offload = HostOffload(settings.host_to_device_ratio, _buffer_tokens(settings, group.indexer.top_k))
    model = load_model(args, backend, reserved, offload=offload)
    pools = model.info.limits.pools
    (device,) = (pool for pool in pools if pool.kind is CacheKind.HOST_OFFLOADED)
    _log_pool_sizes(group, pools[kv.sparse_group].tokens, device.tokens, offload.buffer)
    return model


def _settings(args: ModelArgs) -> HiSparseConfig:
    try:
        return msgspec.convert(args.hisparse_config, HiSparseConfig, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(f"--hisparse-config: {error}") from None


def _buffer_tokens(settings: HiSparseConfig, index_top_k: int) -> int:
    if settings.top_k not in (None, index_top_k):
        raise LaunchError(f"--hisparse-config: top_k is {settings.top_k}, but the model's index_topk is {index_top_k}")
    buffer = settings.device_buffer_size or _BUFFER_PER_TOP_K * index_top_k
    if buffer < index_top_k:
        raise LaunchError(
            f"--hisparse-config: device_buffer_size {buffer} is less than the model's index_topk {index_top_k}"
        )
    return buffer


def _log_pool_sizes(group: CacheGroup, host_tokens: int, device_tokens: int, buffer: int) -> None:
    index_bytes = group.index_bytes_per_token
    latent_bytes = group.bytes_per_token(int8=False) - index_bytes
    sizes = map(format_bytes, (device_tokens * latent_bytes, host_tokens * index_bytes))
    logger.info("HiSparse's device pool: %d tokens, up to %s, and %s of index keys", device_tokens, *sizes)
    logger.info("HiSparse's host pool: %d tokens, up to %s", host_tokens, format_bytes(host_tokens * latent_bytes))
    logger.info("A decoding request keeps up to %d tokens on the device. The prefix cache is off", buffer)
