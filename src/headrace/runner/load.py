"""Loads the model that the launch arguments name. Whatever can be checked without the weights is checked first."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.backends.backend import Accelerator, Backend, EmbeddingBackend, KvShape
from headrace.config.compatibility import check_compatibility
from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from headrace.core.info import EngineInfo, Limits
from headrace.models.architecture import Architecture
from headrace.models.config import ModelConfig
from headrace.models.loading.checkpoint import find_tokenizer, open_checkpoint
from headrace.models.loading.traits import traits_of
from headrace.models.loading.unused_tensors import check_unused
from headrace.models.weights.loader import Weights
from headrace.models.weights.storage import precision_of
from headrace.runner.device import resolve_device
from headrace.runner.diffusion import check_diffusion_args, with_diffusion_blocks
from headrace.runner.embedding import EmbeddingRunner
from headrace.runner.host import available_memory, usable_threads
from headrace.runner.limits import (
    MemoryEstimate,
    check_pools_fit,
    format_bytes,
    gpu_defaults,
    longest_context,
    max_draft_tokens,
    resolve_limits,
    unconstrained_limits,
    with_lora_limits,
    with_room_for_whole_inputs,
)
from headrace.runner.model import CompileRunner, LoadedModel
from headrace.runner.model_runner import ModelRunner
from headrace.runner.multimodal import MultiModalInputBuilder
from headrace.runner.pool_sizes import GroupCost
from headrace.runner.provenance import DigestedTensors, launch_digest
from headrace.runner.shard_spec import UNSHARDED, ShardSpec
from headrace.runner.vision_encoder import VisionEncoder, image_info

logger = logging.getLogger(__name__)

_DEFAULT_GRAPH_LIMIT: Final = 512
_HOST_ADVICE: Final = "lower --max-total-tokens, --max-running-requests or --chunked-prefill-size"


class Footprint(Struct, frozen=True):
    """The memory that a model needs, in bytes.

    A loader is given the footprint of the draft model, so that it leaves room for that model.
    """

    weights: int = 0
    kv_per_token: int = 0


NO_FOOTPRINT: Final = Footprint()


class HostOffload(Struct, frozen=True):
    """HiSparse's settings, with which the KV of a model's sparse-attention layers is kept in a host pool.

    The model then gets an extra cache group, of kind `HOST_OFFLOADED`, for those layers' pages on the device.
    """

    host_to_device_ratio: float
    buffer: int  # the device slots that a request keeps while it decodes


ModelLoader = Callable[[ModelArgs, Backend | None, Footprint], LoadedModel]


def footprint(args: ModelArgs, state_slots: int) -> Footprint:
    """Returns a draft model's footprint. If it has recurrent layers, their `state_slots` count among the weights."""
    checkpoint = open_checkpoint(args)
    kv = kv_shape(args, checkpoint.config.architecture)
    states = state_slots * sum(group.bytes_per_slot for group in kv.groups)
    return Footprint(checkpoint.open_tensors().nbytes(precision_of(args)) + states, kv.bytes_per_token)


def load_model(
    args: ModelArgs,
    backend: Backend | None = None,
    reserved: Footprint = NO_FOOTPRINT,
    shard_spec: ShardSpec = UNSHARDED,
    offload: HostOffload | None = None,
    state_slots: int = 0,
) -> LoadedModel:
    """Loads the weights, sizes the KV cache and compiles the forward pass.

    `reserved` is memory to leave free for another model, such as a draft model. That model's KV pool will hold as many
    tokens as this model's. `state_slots` fixes the size of the pool of recurrent states, if the model has one.
    """
    on_cuda = isinstance(backend, Accelerator) or (backend is None and resolve_device(args) == "cuda")
    check_compatibility(args, on_cuda=on_cuda)
    if on_cuda:
        backend = backend or _cuda_backend(args)
    unsharded = open_checkpoint(args)
    checkpoint = shard_spec.checkpoint(unsharded)
    config, architecture = checkpoint.config, checkpoint.config.architecture
    check_compatibility(args, traits_of(config), config.name, on_cuda)
    check_diffusion_args(args, config)
    images = image_info(args, unsharded.config)
    args = with_room_for_whole_inputs(args, config, images, on_cuda)
    tokenizer = "" if args.skip_tokenizer_init else find_tokenizer(args)
    tensors, started = checkpoint.open_tensors(), time.monotonic()
    backend = backend or _cpu_backend(args.threads)
    # A CPU accumulates in float32 and scales its KV, so only a GPU's activations can overflow.
    precision = precision_of(args, needs_range=isinstance(backend, Accelerator) and architecture.overflows_float16)
    if isinstance(backend, Accelerator) and precision.dtype:
        backend.set_activation_dtype(precision.dtype)
    source = DigestedTensors(tensors) if args.enable_hierarchical_cache else tensors
    weights, weight_bytes = Weights(backend.ops, source, precision), tensors.nbytes(precision)
    with _if_out_of_memory("the vision encoder's weights do not fit"):
        vision_encoder = (
            VisionEncoder(args, architecture, images, weights, backend, shard_spec.embeds_inputs) if images else None
        )
    # This comes after the vision encoder, which is not sharded.
    weights.ops = shard_spec.ops(backend.ops, weights.parameters)
    if vision_encoder:
        weight_bytes = max(weight_bytes - weights.nbytes, 0)
        reserved = replace(reserved, weights=reserved.weights + vision_encoder.working_bytes)
    kv = kv_shape(args, architecture, offload)
    costs = group_costs(kv, reserved, offload, max_draft_tokens(args), state_slots)
    if isinstance(backend, Accelerator):
        limits, compile_runner = _load_on_gpu(
            args, architecture, weights, weight_bytes, reserved, kv, costs, backend, shard_spec, vision_encoder
        )
        advice = "lower --mem-fraction-static, --max-total-tokens or --cuda-graph-max-bs"
    else:
        limits, compile_runner = _load_on_host(
            args, config, weights, weight_bytes, reserved, kv, costs, backend, shard_spec, vision_encoder
        )
        advice = _HOST_ADVICE
    check_unused(tensors, weights.parameters.keys(), overridden=bool(args.json_model_override_args))
    weights.finish()
    info = EngineInfo(
        model=replace(config.info(weights.dtype, weights.nbytes), load_format=checkpoint.format, images=images),
        limits=limits,
        tokenizer_folder=str(tokenizer),
        device="cuda" if isinstance(backend, Accelerator) else "cpu",
        accelerator=backend.description,
        kv_bytes=_kv_bytes(kv, limits),
    )
    if isinstance(source, DigestedTensors):
        info = replace(info, provenance=launch_digest(args, backend, config, info.model, source))
    with _if_out_of_memory(advice):
        model = LoadedModel(config, backend, weights, info, compile_runner)
    if checkpoint.format == "dummy":
        logger.warning("The weights are random (--load-format dummy), so answers mean nothing")
    size, seconds = format_bytes(weights.nbytes), time.monotonic() - started
    logger.info("Loaded %s: %s, %s of %s, in %.1f s", args.model_path, config.name, size, weights.dtype, seconds)
    return model


def _load_on_host(
    args: ModelArgs,
    config: ModelConfig,
    weights: Weights,
    weight_bytes: int,
    reserved: Footprint,
    kv: KvShape,
    costs: list[GroupCost],
    backend: Backend,
    shard_spec: ShardSpec,
    vision_encoder: VisionEncoder | None,
) -> tuple[Limits, CompileRunner]:
    architecture, embedding = config.architecture, config.embedding
    available = shard_spec.host_memory(args.host_memory or available_memory())
    memory = MemoryEstimate(available, weight_bytes + reserved.weights, costs)
    limits = resolve_limits(args, longest_context(args, config), memory)
    limits = shard_spec.agree_on_limits(
        with_lora_limits(args, with_diffusion_blocks(limits, architecture.diffusion), by_default=True)
    )
    with _if_out_of_memory(_HOST_ADVICE):
        forward = architecture.build(weights)
    if embedding is None:
        return limits, lambda: ModelRunner(
            backend.compile(forward, kv, limits), limits, 1, _compile_vision(vision_encoder, limits)
        )
    assert isinstance(backend, EmbeddingBackend)
    return limits, lambda: EmbeddingRunner(backend.compile_embedder(forward, kv, limits), limits)


def _load_on_gpu(
    args: ModelArgs,
    architecture: Architecture,
    weights: Weights,
    weight_bytes: int,
    reserved: Footprint,
    kv: KvShape,
    costs: list[GroupCost],
    gpu: Accelerator,
    shard_spec: ShardSpec,
    vision_encoder: VisionEncoder | None,
) -> tuple[Limits, CompileRunner]:
    """Builds the model and profiles its largest step. The KV pool gets the memory that is then left."""
    context = architecture.rope.context_length
    with _if_out_of_memory("free the GPU's memory, or choose another with --base-gpu-id"):
        available = gpu.free_memory()
        defaults = gpu_defaults(available)
        unconstrained = unconstrained_limits(args, context, costs, defaults)
        unconstrained = with_diffusion_blocks(unconstrained, architecture.diffusion)
        unconstrained = shard_spec.agree_on_limits(with_lora_limits(args, unconstrained, by_default=False))
        check_pools_fit(args, MemoryEstimate(available, weight_bytes + reserved.weights, costs, 0), unconstrained)
        forward = architecture.build(weights)
    logger.info("Device: %s. Compiling its kernels, which is slow only the first time", gpu.description)
    with _if_out_of_memory("lower --chunked-prefill-size or --max-running-requests"):
        working = gpu.working_memory(forward, kv, unconstrained)
    memory = MemoryEstimate(available, available - gpu.free_memory() + reserved.weights, costs, working)
    limits = resolve_limits(args, context, memory, defaults)
    limits = shard_spec.agree_on_limits(
        with_lora_limits(args, with_diffusion_blocks(limits, architecture.diffusion), by_default=False)
    )
    in_flight = 1 if args.disable_overlap_schedule else 2
    return limits, lambda: ModelRunner(
        gpu.compile(forward, kv, limits), limits, in_flight, _compile_vision(vision_encoder, limits)
    )


def _compile_vision(vision_encoder: VisionEncoder | None, limits: Limits) -> MultiModalInputBuilder | None:
    return vision_encoder.compile(limits) if vision_encoder else None


def kv_shape(args: ModelArgs, architecture: Architecture, offload: HostOffload | None = None) -> KvShape:
    kv = replace(architecture.kv, int8=args.kv_cache_dtype == "int8")
    if offload is None or kv.sparse_group is None:
        return kv
    device = replace(kv.groups[kv.sparse_group], kind=CacheKind.HOST_OFFLOADED, window=offload.buffer, indexer=None)
    return replace(kv, groups=(*kv.groups, device))


def group_costs(
    kv: KvShape, reserved: Footprint, offload: HostOffload | None, draft_tokens: int = 0, state_slots: int = 0
) -> list[GroupCost]:
    """Returns the memory cost of each cache group.

    `reserved` is the footprint of a draft model, whose KV pool has one page for each page of the primary cache group.
    The draft model's bytes per token are therefore added to that group's.
    """
    primary, *others = (
        GroupCost(
            group.bytes_per_token(kv.int8),
            group.kind,
            group.window,
            offload.host_to_device_ratio if offload and group.indexer else 1,
            group.bytes_per_slot,
            group.bytes_per_draft_token,
            draft_tokens,
            state_slots,
        )
        for group in kv.groups
    )
    return [replace(primary, bytes_per_token=primary.bytes_per_token + reserved.kv_per_token), *others]


def _kv_bytes(kv: KvShape, limits: Limits) -> int:
    return sum(
        group.bytes_per_token(kv.int8) * pool.tokens + group.bytes_per_slot * pool.state_slots
        for group, pool in zip(kv.groups, limits.pools, strict=True)
    )


@contextmanager
def _if_out_of_memory(advice: str) -> Iterator[None]:
    """Turns a `MemoryError` into a `LaunchError` that gives `advice`."""
    try:
        yield
    except MemoryError as error:
        raise LaunchError(f"out of memory while loading: {advice}") from error


def _cuda_backend(args: ModelArgs) -> Accelerator:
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
