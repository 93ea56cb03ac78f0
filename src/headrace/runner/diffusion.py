"""Launch checks and scheduler limits for block diffusion models."""

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.info import DiffusionInfo, Limits
from headrace.models.config import ModelConfig


def check_diffusion_args(args: ModelArgs, config: ModelConfig) -> None:
    """Refuses the diffusion flags with any other kind of model."""
    if config.architecture.diffusion is None and (args.dllm_algorithm or args.dllm_algorithm_config):
        flag = "--dllm-algorithm" if args.dllm_algorithm else "--dllm-algorithm-config"
        raise LaunchError(f"{flag} is for diffusion models, and {config.name} is not one")


def with_diffusion_blocks(limits: Limits, blocks: DiffusionInfo | None) -> Limits:
    """Sets the diffusion block size, and rounds the chunked prefill size down to whole blocks.

    Prefill chunks consist of whole blocks, so an admitted prompt could not use a partial block of token budget.
    """
    if blocks is None:
        return limits
    chunk = max(limits.chunked_prefill_size // blocks.size, 1) * blocks.size
    return replace(limits, block=blocks.size, chunked_prefill_size=chunk)
