"""Builds the dLLM plugin from the launch arguments."""

import logging
from typing import Final

import msgspec

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.info import ModelInfo
from headrace.features.diffusion.algorithms import ALGORITHMS, Algorithm
from headrace.features.diffusion.strategy import Diffusion
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

# The model reads `block_size`. `vectorized_decoding` chooses between two equivalent routines in SGLang.
_NON_ALGORITHM_KEYS: Final = ("block_size", "vectorized_decoding")


def dllm_algorithm_of(args: ModelArgs) -> Algorithm:
    kind = ALGORITHMS[args.dllm_algorithm or "LowConfidence"]
    settings = {key: value for key, value in args.dllm_algorithm_config.items() if key not in _NON_ALGORITHM_KEYS}
    if unknown := sorted(settings.keys() - kind.__struct_fields__):
        known = ", ".join(("block_size", *kind.__struct_fields__))
        raise LaunchError(f"--dllm-algorithm-config: {kind.__name__} has no setting {unknown[0]!r} (it has: {known})")
    try:
        # The conversion is not strict, because YAML reads 1e-3 as a string.
        return msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(f"--dllm-algorithm-config: {error}") from None


def build_dllm(args: ModelArgs, model: ModelInfo, scheduler: Scheduler) -> Diffusion | None:
    if model.diffusion is None:
        return None
    algorithm, chunk = dllm_algorithm_of(args), scheduler.config.limits.chunked_prefill_size
    logger.info("Diffusion: %s, in blocks of %d; prompts in chunks of %d", algorithm, model.diffusion.size, chunk)
    return Diffusion(scheduler, algorithm, model.diffusion.mask_token)
