"""Loads and compiles a model's vision encoder."""

import logging
from typing import Final

from headrace.backends.backend import Backend, EncodingBackend
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.multimodal import DynamicResolutionLayout, ImageInfo
from headrace.models.architecture import Architecture
from headrace.models.config import ModelConfig
from headrace.models.source import locate
from headrace.models.vision.chunking import StageGroup
from headrace.models.vision.encoder import (
    PREPROCESSOR_FILES,
    MultiModalModel,
    VisionModel,
    make_image_info,
    read_image_processor,
    reads_images,
)
from headrace.models.weights.loader import Weights
from headrace.runner.encoder_cache import EncoderCache
from headrace.runner.multimodal import MultiModalInputBuilder

logger = logging.getLogger(__name__)

_ACTIVATION_COPIES: Final = 16  # an encoder pass's activations per token, in multiples of its hidden size


def image_info(args: ModelArgs, config: ModelConfig) -> ImageInfo | None:
    """Returns the model's image preprocessing settings, or None for a text-only model."""
    architecture, vocab_size = config.architecture, config.architecture.vocab_size
    if args.mmproj and not (args.language_model_only or config.image_processor):
        raise LaunchError(f"--mmproj is only for a GGUF model, and {args.model_path} is not one")
    if not reads_images(architecture):
        if args.mm_process_config:
            logger.warning("--mm-process-config has no effect, because %s reads no images here", config.name)
        return None
    if (saved := config.image_processor) is None:
        source = locate(args.model_path, args.revision, lambda _: ["config.json"])
        newer, usual = PREPROCESSOR_FILES
        source.fetch_optional([usual], rare=[newer])
        saved = read_image_processor(architecture, source.folder)
    else:
        logger.info("Vision encoder: %s", saved.origin)
    info = make_image_info(architecture, saved, args.mm_process_config)
    if info.placeholder >= vocab_size:
        raise LaunchError(f"image_token_id {info.placeholder} is outside the vocabulary of {vocab_size}")
    return info


def encoder_working_bytes(architecture: Architecture, info: ImageInfo, model: VisionModel) -> int:
    """Returns the memory to leave free for encoding, and for the DeepStack features of the largest image.

    Those features can outgrow the encoder cache, which keeps an image of any size while a prompt needs it.
    """
    max_tokens = max(group.limits.context_length for group in model.stage_groups) // info.merge_size**2
    deepstack_bytes = max_tokens * architecture.deepstack_levels * architecture.hidden_size * 4
    return sum(map(_working_bytes, model.stage_groups)) + deepstack_bytes


def _working_bytes(stages: StageGroup) -> int:
    kv, limits, row_bytes = stages.kv, stages.limits, stages.heads.query * stages.heads.size * 4
    return limits.max_total_tokens * kv.bytes_per_token + limits.chunked_prefill_size * _ACTIVATION_COPIES * row_bytes


class VisionEncoder:
    """A vision encoder whose weights are loaded. `compile` makes its stages runnable, behind an encoder cache.

    A stage is a part of the encoder that runs as one forward pass. The stages that have the same head shape are
    compiled together, as a `StageGroup`.

    Under tensor parallelism every rank loads the whole encoder, so that weight updates and a GPU's choice of dtype work
    alike on all of them. Only rank 0 runs it, which is what `encodes` says.
    """

    def __init__(
        self,
        args: ModelArgs,
        architecture: Architecture,
        info: ImageInfo,
        weights: Weights,
        backend: Backend,
        encodes: bool,
    ) -> None:
        assert isinstance(architecture, MultiModalModel)
        assert isinstance(backend, EncodingBackend)
        self._model = architecture.build_vision_model(
            weights, info, args.context_length or architecture.rope.context_length
        )
        self._info = info
        self._backend = backend
        self._encodes = encodes
        self._width = (1 + architecture.deepstack_levels) * architecture.hidden_size
        self.working_bytes = encoder_working_bytes(architecture, info, self._model) if encodes else 0
        heads = architecture.heads
        # Estimate the language model's multiply-accumulates per token, from its attention projections and its MLP. The
        # encoder may then do about one prefill chunk's work in each step.
        inner = 2 * (heads.query + heads.kv) * heads.size + 3 * architecture.intermediate_size
        self._macs_per_token = architecture.num_hidden_layers * architecture.hidden_size * inner

    def compile(self, limits: Limits) -> MultiModalInputBuilder:
        uses_mrope = isinstance(self._info.layout, DynamicResolutionLayout)
        if not self._encodes:
            return MultiModalInputBuilder(None, self._info, self._width, uses_mrope)
        encoders = {
            each: self._backend.compile_encoder(each.forwards, each.kv, each.limits)
            for each in self._model.stage_groups
        }
        encoder_cache = EncoderCache(self._model, encoders, limits.chunked_prefill_size * self._macs_per_token)
        return MultiModalInputBuilder(encoder_cache, self._info, self._width, uses_mrope)
