"""Checks the tensor-parallel flags, and that all ranks were launched alike."""

import hashlib
from importlib.metadata import version
from importlib.util import find_spec
from typing import Final

from msgspec.structs import asdict, replace

from headrace.backends.quantized import dequantize
from headrace.config.compatibility import check_compatibility
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.models.loading.checkpoint import Checkpoint
from headrace.runner.device import resolve_device
from headrace.runner.host import usable_threads

LaunchTerms = dict[str, str]  # the values that all ranks must agree on, keyed by the names that errors show

_SHARED_FLAGS: Final = (
    "tp_size", "nnodes", "dtype", "quantization", "kv_cache_dtype", "is_embedding", "context_length",
    "max_running_requests", "chunked_prefill_size", "cuda_graph_max_bs", "disable_cuda_graph",
    "disable_overlap_schedule", "enable_deterministic_inference", "enable_hierarchical_cache",
)  # fmt: skip


def check_leader(args: ModelArgs) -> None:
    """Raises `LaunchError` unless `args` are valid for rank 0, which runs the scheduler."""
    if args.node_rank:
        raise LaunchError(f"--node-rank {args.node_rank} takes no requests; start that machine with `headrace serve`")
    if args.tp_size > 1 or args.nnodes > 1:
        local_ranks(args)


def local_ranks(args: ModelArgs) -> range:
    """Checks the flags, and returns the ranks that run on this node."""
    check_compatibility(args)
    if args.tp_size % args.nnodes:
        raise LaunchError(f"--tp-size {args.tp_size} must be a multiple of --nnodes {args.nnodes}")
    if args.node_rank >= args.nnodes:
        raise LaunchError(f"--node-rank {args.node_rank} must be below --nnodes {args.nnodes}")
    if args.nnodes > 1 and not args.dist_init_addr:
        raise LaunchError(f"--nnodes {args.nnodes} needs --dist-init-addr, a HOST:PORT on machine 0")
    if find_spec("torch") is None:
        raise LaunchError(
            f"--tp-size {args.tp_size} needs torch: run pip install '.[distributed]' in Headrace's folder"
        )
    count = args.tp_size // args.nnodes
    return range(args.node_rank * count, (args.node_rank + 1) * count)


def args_for_rank(args: ModelArgs, rank: int) -> ModelArgs:
    """Returns the arguments for one rank, with its own GPU and its share of the node's threads."""
    ranks = local_ranks(args)
    threads = max(1, (args.threads or usable_threads()[0]) // len(ranks))
    return replace(
        args,
        threads=threads,
        base_gpu_id=args.base_gpu_id + ranks.index(rank),
        skip_tokenizer_init=args.skip_tokenizer_init or rank > 0,
    )


def launch_terms(args: ModelArgs, checkpoint: Checkpoint) -> LaunchTerms:
    """Returns what all ranks must agree on.

    A model's path may differ between nodes, so its config and a sample of its weights identify it.
    """
    architecture = checkpoint.config.architecture
    terms = {f"the version of {package}": version(package).partition("+")[0] for package in ("headrace", "torch")}
    terms |= {f"--{flag.replace('_', '-')}": str(getattr(args, flag)) for flag in _SHARED_FLAGS}
    terms |= {"--device": resolve_device(args), "--load-format": checkpoint.format}
    terms |= {"the model's type": architecture.model_type}
    terms |= {f"the model's {field}": str(value) for field, value in asdict(architecture).items()}
    return terms | {"the digest of the model's weights": _digest(checkpoint)}


def disagreement(ours: LaunchTerms, theirs: LaunchTerms, rank: int) -> str | None:
    """Returns an error message for the first term on which `rank` differs from rank 0, or None."""
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"the launches disagree: {name} is {theirs.get(name)} on rank {rank}, but {value} on rank 0"
    return None


def _digest(checkpoint: Checkpoint) -> str:
    """Hashes a sample of the last attention layer's weights, apart from its MLP, which nearly any training changes."""
    tensors, digest = checkpoint.open_tensors(), hashlib.sha256()
    architecture = checkpoint.config.architecture
    layer = f"layers.{max(filter(architecture.has_attention, range(architecture.num_hidden_layers)), default=0)}."
    for name, shape in sorted(tensors.shapes().items()):
        if layer in name and ".mlp." not in name:
            digest.update(dequantize(tensors.read(name, shape))[:64].tobytes())
    return digest.hexdigest()[:12]
